//! Bird's-eye-view images.

use std::{io::BufWriter, ops::Range, path::Path};

use crate::{
    base::{DType, Device, Error, Result, require},
    tensor::{TensorView, check::arg},
    voxelize::{
        Grid,
        grid::{Real, check_points},
    },
};

/// The palette: the background, the lines between panels, heights from low to high, then the labels of boxes.
const BACKGROUND: [u8; 3] = [14, 17, 23];
const SEPARATOR: [u8; 3] = [70, 76, 88];
const COLORMAP: [[f64; 3]; 4] =
    [[50.0, 100.0, 200.0], [40.0, 200.0, 190.0], [250.0, 220.0, 70.0], [255.0, 110.0, 80.0]];
const FIRST_HEIGHT_INDEX: u8 = 2;
const HEIGHT_LEVEL_COUNT: u8 = 14;
const FIRST_LABEL_INDEX: u8 = FIRST_HEIGHT_INDEX + HEIGHT_LEVEL_COUNT;
const LABEL_COLORS: [[u8; 3]; 6] =
    [[255, 255, 255], [255, 90, 220], [130, 255, 90], [255, 60, 60], [190, 150, 255], [255, 170, 30]];

/// Panels that each show a grid's bounds from above, with x to the right, y upwards and the maximum height as color.
///
/// ```
/// use sparsevox::{TensorView, points::{Grid, Picture}};
/// # let directory = tempfile::tempdir()?;
/// let points = TensorView::new(&[0.0f32, 0.0, 0.0, 4.0, 3.0, 1.0], &[2, 3])?;
/// let mut picture = Picture::new(&Grid::around(&[0.1; 3], points)?, 400)?;
/// picture.add_points(points)?;
/// picture.save(directory.path().join("scan.png"))?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Picture {
    grid: Grid,
    width: usize,
    height: usize,
    panels: Vec<Vec<u8>>,
}

impl Picture {
    /// A picture of a three-dimensional grid, with no panels yet. The longer side of each is `pixels` long.
    pub fn new(grid: &Grid, pixels: usize) -> Result<Self> {
        require!(grid.dims == 3, "grid", "3 axes", "{}", grid.dims);
        require!((1..=8192).contains(&pixels), "pixels", "1 to 8192", "{pixels}");
        let sides = [0, 1].map(|axis| grid.voxel_size[axis] * f64::from(grid.cell_counts[axis]));
        let [width, height] =
            sides.map(|side| ((side / sides[0].max(sides[1]) * pixels as f64).round() as usize).max(1));
        Ok(Self { grid: *grid, width, height, panels: Vec::new() })
    }

    /// Adds a panel of host `[N, C]` points. Those outside the grid are skipped.
    pub fn add_points<T>(&mut self, points: TensorView<T>) -> Result<()> {
        let points = points.erase();
        arg("points", points).on(Device::Cpu)?;
        check_points(points, 3)?;
        match points.dtype() {
            DType::F32 => self.add_typed_points::<f32>(points.typed()?),
            _ => self.add_typed_points::<f64>(points.typed()?),
        }
    }

    fn add_typed_points<T: Real>(&mut self, points: TensorView<T>) -> Result<()> {
        let (Grid { minimum, voxel_size: size, cell_counts: cells, .. }, points) = (self.grid, points.to_ndarray()?);
        self.add_cuboids(points.rows().into_iter().map(|point| {
            let normalize = |axis: usize, value: f64| (value - minimum[axis]) / (size[axis] * f64::from(cells[axis]));
            [0, 1, 2].map(|axis| normalize(axis, point[axis].as_())).map(|position| position..position)
        }));
        Ok(())
    }

    /// Adds a panel of host voxel coordinates whose last three columns are z, y and x. Their `shape` is scaled to
    /// the picture's bounds, so it may be that of any stage of a network.
    pub fn add_voxels<T>(&mut self, coords: TensorView<T>, shape: &[usize]) -> Result<()> {
        arg("coords", coords).on(Device::Cpu)?.dtype(DType::I32)?.shape(&[None, None])?;
        require!(coords.shape()[1] >= 3, "coords", "at least 3 columns", "shape {:?}", coords.shape());
        require!(shape.len() == 3, "shape", "3 sizes", "{shape:?}");
        let coords = coords.erase().typed::<i32>()?.to_ndarray()?;
        self.add_cuboids(coords.rows().into_iter().map(|voxel| {
            [0, 1, 2].map(|axis| {
                let (cell, cells) = (f64::from(voxel[voxel.len() - 1 - axis]), shape[2 - axis] as f64);
                cell / cells..(cell + 1.0) / cells
            })
        }));
        Ok(())
    }

    /// Draws the outline and the heading of each box on the last panel, in a color that depends on its label.
    ///
    /// `boxes` are the host `[N, columns]` rows of one sample of [`decode_boxes`](crate::ops::decode_boxes): each
    /// starts with a box and ends with a label. Rows with a negative label or a value that is not finite are skipped.
    pub fn draw_boxes(&mut self, boxes: TensorView<f32>) -> Result<()> {
        arg("boxes", boxes).on(Device::Cpu)?.shape(&[None, None])?;
        require!(boxes.shape()[1] >= 8, "boxes", "at least 8 columns", "shape {:?}", boxes.shape());
        let panel = self.panels.last_mut().ok_or_else(|| Error::argument("picture", "at least one panel", "none"))?;
        let (grid, pixel_counts) = (self.grid, [self.width, self.height]);
        let pixel_sizes =
            [0, 1].map(|axis| grid.voxel_size[axis] * f64::from(grid.cell_counts[axis]) / pixel_counts[axis] as f64);
        let line_width = pixel_sizes[0].max(pixel_sizes[1]);
        for row in boxes.to_ndarray()?.rows() {
            let label = row[row.len() - 1];
            if label < 0.0 || !row.iter().all(|value| value.is_finite()) {
                continue;
            }
            let color = FIRST_LABEL_INDEX + (label as usize % LABEL_COLORS.len()) as u8;
            let center = [0, 1].map(|axis| f64::from(row[axis]) - grid.minimum[axis]);
            let ([half_dx, half_dy], (sin, cos)) =
                ([row[3], row[4]].map(|size| f64::from(size) / 2.0), f64::from(row[6]).sin_cos());

            // Yields the index of each pixel near the box along `axis`, and its offset from the centre.
            let list_pixels = |axis: usize| {
                let radius = half_dx.hypot(half_dy) + 2.0 * line_width;
                let [first, end] =
                    [-radius, radius].map(|offset| ((center[axis] + offset) / pixel_sizes[axis]) as usize);
                (first..end.min(pixel_counts[axis]))
                    .map(move |index| (index, (index as f64 + 0.5) * pixel_sizes[axis] - center[axis]))
            };
            for ((pixel_y, y), (pixel_x, x)) in list_pixels(1).flat_map(|y| list_pixels(0).map(move |x| (y, x))) {
                let (forward, lateral) = (cos * x + sin * y, cos * y - sin * x);
                // The outline is outside the box, so that it does not hide the points on the object's surface.
                let is_outline = (0.0..line_width).contains(&(forward.abs() - half_dx).max(lateral.abs() - half_dy));
                let is_heading = (0.0..half_dx).contains(&forward) && lateral.abs() <= line_width / 2.0;
                if is_outline || is_heading {
                    panel[(self.height - 1 - pixel_y) * self.width + pixel_x] = color;
                }
            }
        }
        Ok(())
    }

    /// Adds a panel of cuboids, x first and as fractions of the grid's extent. Each covers at least a pixel.
    fn add_cuboids(&mut self, cuboids: impl Iterator<Item = [Range<f64>; 3]>) {
        let to_pixel_range = |range: &Range<f64>, count: usize| {
            let first = ((range.start * count as f64) as usize).min(count - 1);
            first..((range.end * count as f64) as usize).clamp(first + 1, count)
        };
        let mut panel = vec![0; self.width * self.height];
        for [x, y, z] in cuboids.filter(|ranges| ranges.iter().all(|range| (0.0..1.0).contains(&range.start))) {
            let color = FIRST_HEIGHT_INDEX
                + (((z.start + z.end) / 2.0 * f64::from(HEIGHT_LEVEL_COUNT)) as u8).min(HEIGHT_LEVEL_COUNT - 1);
            for row in to_pixel_range(&y, self.height) {
                let row = &mut panel[(self.height - 1 - row) * self.width..];
                row[to_pixel_range(&x, self.width)].iter_mut().for_each(|pixel| *pixel = color.max(*pixel));
            }
        }
        self.panels.push(panel);
    }

    /// Saves the panels as a PNG file, three to a row. On failure an existing file is unchanged.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let (path, panel_count) = (path.as_ref(), self.panels.len());
        require!(panel_count > 0, "picture", "at least one panel", "none");
        let column_count = panel_count.min(3);
        let (width, height) =
            (column_count * (self.width + 1) - 1, panel_count.div_ceil(column_count) * (self.height + 1) - 1);
        let mut pixels = vec![FIRST_HEIGHT_INDEX - 1; width * height];
        for (index, panel) in self.panels.iter().enumerate() {
            let offset = index / column_count * (self.height + 1) * width + index % column_count * (self.width + 1);
            for (source, destination) in panel.chunks(self.width).zip(pixels[offset..].chunks_mut(width)) {
                destination[..self.width].copy_from_slice(source);
            }
        }
        let result = crate::base::atomic_file::write_atomically(path, |file| {
            let mut encoder = png::Encoder::new(BufWriter::new(file), width as u32, height as u32);
            encoder.set_color(png::ColorType::Indexed);
            encoder.set_filter(png::Filter::NoFilter);
            encoder.set_palette(make_palette());
            let mut writer = encoder.write_header()?;
            writer.write_image_data(&pixels)?;
            Ok(writer.finish()?)
        });
        result.map_err(|cause| Error::file(path, cause))
    }
}

fn make_palette() -> Vec<u8> {
    let heights = (0..HEIGHT_LEVEL_COUNT).map(|level| {
        let position = (f64::from(level) + 0.5) / f64::from(HEIGHT_LEVEL_COUNT) * (COLORMAP.len() - 1) as f64;
        let (low, high) = (COLORMAP[position as usize], COLORMAP[position as usize + 1]);
        [0, 1, 2].map(|channel| (low[channel] + (high[channel] - low[channel]) * position.fract()) as u8)
    });
    [BACKGROUND, SEPARATOR].into_iter().chain(heights).chain(LABEL_COLORS).flatten().collect()
}
