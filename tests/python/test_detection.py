"""sparsevox.detection: IoU against shapely, NMS, and the decoders against decoding in torch."""

import itertools
import math
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from sparsevox.detection import (
    AnchorDecoder,
    CenterDecoder,
    Nms,
    box_iou_3d,
    box_iou_bev,
    circle_nms,
    rotated_nms,
    unpack_boxes,
)


def make_random_boxes(count, extent=8.0):
    return torch.rand(count, 7) * torch.tensor([extent, extent, 2, 5, 3, 2, 13]) + torch.tensor(
        [50, -70, 0, 0.1, 0.1, 0.1, -6.5]
    )


def make_lattice_boxes():
    """Returns boxes that are identical, nested, touching at edges and corners, and of zero size."""
    axes = [0, 1, 2], [0, 1], [0, 1], [0, 2, 4], [1, 2], [1], [0, math.pi / 4, math.pi / 2, math.pi, 1e-6]
    return torch.tensor(list(itertools.product(*axes)))


def compute_shapely_ious(boxes, is_3d):
    shapely = pytest.importorskip("shapely")
    x, y, z, dx, dy, dz, yaw = boxes.double().numpy().T
    corners = (np.outer(dx, [1, -1, -1, 1]) + 1j * np.outer(dy, [1, 1, -1, -1])) / 2
    corners = corners * np.exp(1j * yaw)[:, None] + (x + 1j * y)[:, None]
    polygons = shapely.convex_hull(shapely.multipoints(np.stack([corners.real, corners.imag], -1)))
    intersections, sizes = shapely.area(shapely.intersection(polygons[:, None], polygons)), dx * dy
    if is_3d:
        overlaps = np.minimum.outer(z + dz / 2, z + dz / 2) - np.maximum.outer(z - dz / 2, z - dz / 2)
        intersections, sizes = intersections * overlaps.clip(min=0), sizes * dz
    return torch.from_numpy(intersections / (np.add.outer(sizes, sizes) - intersections).clip(min=1e-12)).float()


def suppress_greedily(scores, is_suppressing):
    kept = []
    for index in scores.argsort(descending=True, stable=True).tolist():
        if not is_suppressing[kept, index].any():
            kept.append(index)
    return kept


@pytest.mark.parametrize("compute_ious", [box_iou_bev, box_iou_3d])
@pytest.mark.parametrize("kind", ["random", "lattice"])
def test_iou_matches_shapely(device, compute_ious, kind):
    boxes = make_random_boxes(150) if kind == "random" else make_lattice_boxes()
    expected = compute_shapely_ious(boxes, compute_ious is box_iou_3d)
    assert_close(compute_ious(boxes.to(device), boxes.to(device)).cpu(), expected, atol=5e-6, rtol=0)


def test_nms_matches_greedy_suppression(device):
    boxes, scores = make_random_boxes(200, extent=20), torch.randint(30, (200,)).half()
    is_near = torch.cdist(boxes[:, :2].double(), boxes[:, :2].double()) <= 1.5
    for nms, threshold, is_suppressing in (
        (circle_nms, 1.5, is_near),
        (rotated_nms, 0.2, compute_shapely_ious(boxes, False) > 0.2),
    ):
        expected = suppress_greedily(scores, is_suppressing)
        assert nms(boxes.to(device), scores.to(device), threshold).tolist() == expected
        assert nms(boxes.to(device), scores.to(device), threshold, 300).tolist() == (expected + [-1] * 300)[:300]
        assert nms(boxes[:0].to(device), scores[:0].to(device), threshold).tolist() == []


class Config(dict):
    __getattr__ = dict.__getitem__


def make_center_tasks(device, class_counts=(1, 2), size=(12, 20)):
    channel_counts = {"center": 2, "center_z": 1, "dim": 3, "rot": 2, "vel": 2, "iou": 1}
    return [
        {
            name: torch.randn(2, count, *size).div(2).to(device)
            for name, count in {**channel_counts, "hm": classes}.items()
        }
        for classes in class_counts
    ]


def make_center_head(**nms_settings):
    """Returns an object with the attributes of OpenPCDet's `CenterHead` that determine its decoding."""
    nms_config = Config(NMS_TYPE="nms_gpu", NMS_THRESH=0.2, NMS_PRE_MAXSIZE=30, NMS_POST_MAXSIZE=25) | nms_settings
    post_processing = Config(
        MAX_OBJ_PER_SAMPLE=40,
        SCORE_THRESH=0.6,
        POST_CENTER_LIMIT_RANGE=[-3, -9, -9, 9, 9, 0.5],
        USE_IOU_TO_RECTIFY_SCORE=True,
        IOU_RECTIFIER=[0.5, 0.6, 0.7],
        NMS_CONFIG=Config(nms_config),
    )
    return SimpleNamespace(
        model_cfg=Config(POST_PROCESSING=post_processing),
        separate_head_cfg=Config(HEAD_ORDER=["vel"], HEAD_DICT={"iou": {}}),
        class_id_mapping_each_head=[torch.tensor([1]), torch.tensor([2, 0])],
        point_cloud_range=np.array([-4, -2, -1, 4, 2, 1], dtype=np.float32),
        voxel_size=[0.1, 0.125, 0.2],
        feature_map_stride=4,
    )


def test_center_decoder_matches_torch(device):
    tasks = make_center_tasks(device)
    for sample, actual in enumerate(unpack_boxes(CenterDecoder.from_openpcdet(make_center_head())(tasks))):
        expected = []
        for task, task_labels in zip(tasks, ([1], [2, 0]), strict=True):
            scores, indices = task["hm"][sample].cpu().sigmoid().flatten().topk(40)
            channels, rows, columns = torch.unravel_index(indices, task["hm"].shape[1:])
            values = {name: tensor[sample].cpu()[:, rows, columns] for name, tensor in task.items()}
            x, y = (columns + values["center"][0]) * 0.4 - 4, (rows + values["center"][1]) * 0.5 - 2
            z, yaw, labels = (
                values["center_z"][0],
                values["rot"][1].atan2(values["rot"][0]),
                torch.tensor(task_labels)[channels],
            )
            exponents = 0.5 + 0.1 * labels
            rectified = scores ** (1 - exponents) * (values["iou"][0] / 2 + 0.5).clamp(0, 1) ** exponents
            boxes = torch.stack([x, y, z, *values["dim"].exp(), yaw, *values["vel"], rectified, labels], 1)
            boxes = boxes[(scores > 0.6) & (x >= -3) & (z <= 0.5)]
            boxes = boxes[boxes[:, -2].argsort(descending=True)[:30]]
            expected.append(boxes[suppress_greedily(boxes[:, -2], box_iou_bev(boxes, boxes) > 0.2)[:25]])
        assert_close(torch.column_stack(actual).cpu(), torch.cat(expected))


class ResidualCoder:
    code_size, encode_angle_by_sincos = 7, False


def test_anchor_decoder_matches_torch(device):
    rows, columns = torch.meshgrid(torch.arange(6.0), torch.arange(9.0), indexing="ij")
    shapes = torch.tensor([[[-1, 3, 4, 2, 0], [-1, 3, 4, 2, 1.57]], [[0, 0.6, 0.8, 1, 0], [0, 0.6, 0.8, 1, 1.57]]])
    positions = torch.stack([0.5 * columns + 1, 0.75 * rows - 2], -1)[:, :, None, None]
    anchors = torch.cat([positions.expand(6, 9, 2, 2, 2), shapes.expand(6, 9, 2, 2, 5)], -1)
    head = SimpleNamespace(
        model_cfg=Config(NUM_DIR_BINS=2, DIR_OFFSET=0.78, DIR_LIMIT_OFFSET=0.0),
        anchors=anchors[None].split(1, dim=3),
        box_coder=ResidualCoder(),
        conv_dir_cls=torch.nn.Identity(),
        num_class=3,
        use_multihead=False,
    )
    nms_config = Config(
        NMS_TYPE="nms_gpu", NMS_THRESH=0.3, NMS_PRE_MAXSIZE=90, NMS_POST_MAXSIZE=80, MULTI_CLASSES_NMS=False
    )
    decoder = AnchorDecoder.from_openpcdet(head, Config(SCORE_THRESH=0.3, NMS_CONFIG=nms_config))
    maps = [torch.randn(1, 4 * count, 6, 9) / 3 for count in (3, 7, 2)]
    (actual,) = unpack_boxes(decoder(*(tensor.to(device) for tensor in maps)))

    anchors = anchors.reshape(-1, 7)
    logits, residuals, directions = (tensor.permute(0, 2, 3, 1).reshape(len(anchors), -1) for tensor in maps)
    diagonals = anchors[:, 3].hypot(anchors[:, 4])
    centers = anchors[:, :3] + residuals[:, :3] * torch.stack([diagonals, diagonals, anchors[:, 5]], 1)
    yaws = (anchors[:, 6] + residuals[:, 6] - 0.78) % math.pi + 0.78 + math.pi * directions.argmax(1)
    boxes = torch.column_stack([centers, anchors[:, 3:6] * residuals[:, 3:6].exp(), yaws, *logits.sigmoid().max(1)])
    boxes = boxes[boxes[:, -2].topk(90).indices]
    expected = boxes[suppress_greedily(boxes[:, -2], box_iou_bev(boxes, boxes) > 0.3)[:80]]
    assert_close(torch.column_stack(actual).cpu(), expected)


def test_decoder_compiles_and_pickles(device):
    decoder, tasks = CenterDecoder.from_openpcdet(make_center_head()), make_center_tasks(device)
    expected = decoder(tasks)
    assert expected.shape == (2, *decoder.output_shape) == (2, 50, 11)
    assert torch.equal(torch.compile(decoder, fullgraph=True, backend="aot_eager")(tasks), expected)
    ordered_tasks = [[task[name] for name in decoder.map_names] for task in tasks]
    assert torch.equal(pickle.loads(pickle.dumps(decoder))(ordered_tasks), expected)


def test_decoder_runs_in_a_cuda_graph(gpu):
    decoder, tasks = CenterDecoder.from_openpcdet(make_center_head()), make_center_tasks(gpu)
    first, graph = decoder(tasks), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = decoder(tasks)
    tasks[0]["hm"].neg_()
    graph.replay()
    assert torch.equal(replayed, decoder(tasks))
    assert not torch.equal(replayed, first)


@pytest.mark.parametrize("logit_scale", [0, 1])
def test_large_anchor_head_is_deterministic_and_matches_the_cpu(gpu, logit_scale):
    anchors = [[-1, dx, dy, 1.6, yaw] for dx, dy in ((3.9, 1.6), (0.8, 0.6), (1.8, 0.6)) for yaw in (0, 1.57)]
    decoder = AnchorDecoder(anchors, 3, (0, -40), (0.4, 0.4), Nms(0.01, max_boxes=4096))
    maps = [logit_scale * torch.randn(2, 18, 200, 176).half(), 0.1 * torch.randn(2, 42, 200, 176).half()]
    first, second = (decoder(*(tensor.to(gpu) for tensor in maps)) for _ in range(2))
    assert torch.equal(first, second)
    assert_close(first.cpu(), decoder(*maps))


def test_derivatives_raise(device):
    boxes = make_random_boxes(3).to(device).requires_grad_()
    with pytest.raises(NotImplementedError, match="box_iou_3d has no gradient"):
        box_iou_3d(boxes, boxes).sum().backward()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward"):
        box_iou_bev(torch.autograd.forward_ad.make_dual(boxes.detach(), boxes.detach()), boxes.detach())


def test_invalid_settings_and_maps_are_rejected(device):
    with pytest.raises(ValueError, match=r"nms\.thresholds: expected a value from 0 to 1, got 2"):
        CenterDecoder([[0]], (0, 0), (1, 1), Nms(2))
    with pytest.raises(ValueError, match="NMS_TYPE: expected 'nms_gpu' or 'class_specific_nms', got 'nms_normal_gpu'"):
        CenterDecoder.from_openpcdet(make_center_head(NMS_TYPE="nms_normal_gpu"))
    decoder, tasks = CenterDecoder.from_openpcdet(make_center_head()), make_center_tasks(device)
    with pytest.raises(ValueError, match=r"tasks\[1\]: expected the maps .*, got \['hm'\]"):
        decoder([tasks[0], {"hm": tasks[1]["hm"]}])
    with pytest.raises(RuntimeError, match=r"maps\[0\]: expected 1 channels in the heatmap map, got 2"):
        decoder(tasks[::-1])
    with pytest.raises(ValueError, match=r"decoded: expected shape .*, got \[50, 11\]"):
        unpack_boxes(decoder(tasks)[0])
