//! Box IoU, NMS and the decoding of detection heads.

mod decode;
mod iou;
mod nms;

child_trials!(decode, iou, nms);
