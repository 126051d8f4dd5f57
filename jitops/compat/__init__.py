"""Drop-in adapters with the names, defaults and conventions of other libraries."""
