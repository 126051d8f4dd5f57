import tempfile
from pathlib import Path

import torch

import jitops as jo


class PostProcess(torch.nn.Module):
    """From a head's deltas and logits to the boxes, scores and classes that are kept."""

    def forward(self, anchors, deltas, logits):
        scores, classes = jo.softmax(logits).max(1)
        boxes = jo.clip_boxes(jo.decode_boxes(anchors, deltas), 480, 640)
        kept = jo.batched_nms(boxes, scores, classes, 0.5, score_threshold=0.6)
        return boxes[kept], scores[kept], classes[kept]


def head_output(height, width):
    anchors = jo.grid_anchors(jo.base_anchors(64, torch.ones(1), torch.ones(1)), 16, height, width)
    return anchors, 0.1 * torch.randn_like(anchors), 2 * torch.randn(len(anchors), 5)


torch.manual_seed(0)
model, example, other = PostProcess(), head_output(15, 20), head_output(30, 40)

compiled = torch.compile(model, fullgraph=True, dynamic=True)
compiled(*example)
torch.testing.assert_close(compiled(*other), model(*other))

program = torch.export.export(model, example, dynamic_shapes=[{0: torch.export.Dim("n")}] * 3)
with tempfile.TemporaryDirectory() as folder:
    torch.export.save(program, Path(folder, "post.pt2"))
    loaded = torch.export.load(Path(folder, "post.pt2")).module()
torch.testing.assert_close(loaded(*other), model(*other))
print(f"{len(loaded(*other)[0])} of {len(other[0])} boxes are kept")
