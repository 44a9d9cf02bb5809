//! The operators on boxes. docs/detection.md describes each.

use sparsevox::{
    Error, Result,
    ops::{self, Decoder},
    tensor::check::arg,
};

use crate::torch::{
    abi::{
        boxing::{SymInt, operators, to_usize},
        tensor::TorchTensor,
    },
    context::TorchContext,
    parts::TensorList,
};

operators! {
    fn box_iou_bev(first: TorchTensor, second: TorchTensor) -> TorchTensor {
        TorchContext::run_and_export(&first, |context| ops::box_iou_bev(context, first.view()?, second.view()?))
    }

    fn box_iou_3d(first: TorchTensor, second: TorchTensor) -> TorchTensor {
        TorchContext::run_and_export(&first, |context| ops::box_iou_3d(context, first.view()?, second.view()?))
    }

    fn rotated_nms(boxes: TorchTensor, scores: TorchTensor, iou_threshold: f64, max_boxes: SymInt) -> TorchTensor {
        let max_boxes = to_usize("max_boxes", max_boxes)?;
        TorchContext::run_and_export(&boxes, |context| {
            ops::rotated_nms(context, boxes.view()?, scores.view()?, iou_threshold as f32, max_boxes)
        })
    }

    fn circle_nms(boxes: TorchTensor, scores: TorchTensor, radius: f64, max_boxes: SymInt) -> TorchTensor {
        let max_boxes = to_usize("max_boxes", max_boxes)?;
        TorchContext::run_and_export(&boxes, |context| {
            ops::circle_nms(context, boxes.view()?, scores.view()?, radius as f32, max_boxes)
        })
    }

    /// `maps` are `[batch, channels, height, width]`, and `decoder` is JSON.
    fn decode_boxes(maps: TensorList, decoder: String) -> TorchTensor {
        let decoder: Decoder = decoder.parse()?;
        let first_map = maps.first().ok_or_else(|| Error::argument("maps", "at least 1 map", 0))?;
        let views = maps.iter().enumerate().map(|(index, map)| {
            let view = map.view()?;
            arg(&format!("maps[{index}]"), view).shape(&[None; 4])?;
            view.permute(&[0, 2, 3, 1])
        });
        let views = views.collect::<Result<Vec<_>>>()?;
        TorchContext::run_and_export(first_map, |context| ops::decode_boxes(context, &views, &decoder))
    }
}
