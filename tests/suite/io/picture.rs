//! Bird's-eye-view images.

use sparsevox::{
    Result, TensorView,
    points::{Grid, Picture},
};

use crate::support::{assertions::assert_error_contains, point_files::load_png};

trials! {
    cpu_only: picture_maps_points_to_pixels, picture_draws_box_outlines;
}

fn picture_maps_points_to_pixels() -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("top.png");
    let mut picture = Picture::new(&Grid::new(&[1.0; 3], &[0.0, 0.0, 0.0, 4.0, 2.0, 14.0])?, 4)?;
    assert_error_contains(picture.save(&path), &["panel"]);
    let points = [3.5, 1.5, 9.5, 3.5, 1.5, 2.5, 0.5, 0.5, 0.5, 4.5, 0.5, 0.5, f64::NAN, 0.5, 0.5];
    picture.add_points(TensorView::new(&points, &[5, 3])?)?;
    picture.add_voxels(TensorView::new(&[0, 0, 0, 1, 0, 0, 0, -1], &[2, 4])?, &[1, 1, 2])?;
    picture.save(&path)?;
    assert_eq!(load_png(&path), (9, [[0, 0, 0, 11, 1, 0, 0, 9, 9], [2, 0, 0, 0, 1, 0, 0, 9, 9]].concat()));
    Ok(())
}

fn picture_draws_box_outlines() -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("top.png");
    let mut picture = Picture::new(&Grid::new(&[1.0; 3], &[-3.0, 0.0, 0.0, 3.0, 7.0, 1.0])?, 7)?;
    // A box that points along y and crosses the left edge, padding, a NaN, and a box that contains the whole panel.
    let boxes = [
        [-2.5, 3.0, 0.0, 4.0, 3.0, 1.0, std::f32::consts::FRAC_PI_2, 0.9, 1.0],
        [1.0, 1.0, 0.0, 1.0, 1.0, 1.0, 0.0, 0.0, -1.0],
        [1.0, 1.0, 0.0, 1.0, f32::NAN, 1.0, 0.0, 0.9, 0.0],
        [0.0, 50.0, 0.0, 1e30, 1e30, 1.0, 0.0, 0.9, 0.0],
    ];
    let boxes = TensorView::new(boxes.as_flattened(), &[4, 9])?;
    assert_error_contains(picture.draw_boxes(boxes), &["panel"]);
    picture.add_points(TensorView::new(&[2.5f32, 6.5, 0.0], &[1, 3])?)?;
    assert_error_contains(picture.draw_boxes(boxes.slice(1, 0..7)?), &["boxes", "8 columns"]);
    picture.draw_boxes(boxes)?;
    picture.save(&path)?;
    let expected = [
        [0, 0, 0, 0, 0, 2],
        [17, 17, 17, 0, 0, 0],
        [17, 0, 17, 0, 0, 0],
        [17, 0, 17, 0, 0, 0],
        [0, 0, 17, 0, 0, 0],
        [0, 0, 17, 0, 0, 0],
        [17, 17, 17, 0, 0, 0],
    ];
    assert_eq!(load_png(&path), (6, expected.concat()));
    Ok(())
}
