//! A dense f64 convolution that shares no code with the crate, and random layers to test with.

use fastrand::Rng;
use ndarray::{Array2, Array3, ArrayD, Axis, Dimension, IxDyn, indices};
use sparsevox::{Context, Geometry, KernelMap, Result, Sites, ops::Activation};

use crate::support::sites::{make_random_coords, make_sites};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LayerKind {
    Submanifold,
    Strided,
    Transposed,
    /// From a strided layer's output back to its input.
    Inverse,
}

/// A layer's geometry and its sites. `coords` are the input sites, or the output sites of an inverse layer.
#[derive(Clone, Debug)]
pub struct Layer {
    pub kind: LayerKind,
    pub batch: usize,
    pub shape: Vec<usize>,
    pub kernel: Vec<usize>,
    pub stride: Vec<usize>,
    pub padding: Vec<usize>,
    pub dilation: Vec<usize>,
    pub output_padding: Vec<usize>,
    pub coords: Vec<Vec<usize>>,
}

impl Layer {
    pub fn random(rng: &mut Rng) -> Self {
        let kind = rng
            .choice([LayerKind::Submanifold, LayerKind::Strided, LayerKind::Transposed, LayerKind::Inverse])
            .unwrap();
        let dims = rng.usize(1..=4);
        let (extent, max_kernel_size) = [(90, 7), (20, 5), (9, 3), (5, 3)][dims - 1];
        loop {
            let mut sample_axes = |range: std::ops::RangeInclusive<usize>| {
                (0..dims).map(|_| rng.usize(range.clone())).collect::<Vec<_>>()
            };
            let (shape, kernel, stride) =
                (sample_axes(extent / 2..=extent), sample_axes(1..=max_kernel_size), sample_axes(1..=3));
            let (padding, dilation, output_padding) = (sample_axes(0..=2), sample_axes(1..=2), sample_axes(0..=1));
            let (batch, row_count, allow_duplicates) =
                (rng.usize(1..=3), rng.choice([0, 1, 40, 150, 150, 300]).unwrap(), rng.u8(..3) == 0);
            let coords = make_random_coords(rng, batch, &shape, row_count, allow_duplicates);
            let layer = Self { kind, batch, shape, kernel, stride, padding, dilation, output_padding, coords };
            if layer.compute_derived_shape().iter().all(|&size| size > 0) {
                return layer;
            }
        }
    }

    /// Returns a 3D layer with the same kernel size, stride and padding on each axis.
    pub fn cubic(
        kind: LayerKind,
        [kernel, stride, padding]: [usize; 3],
        shape: [usize; 3],
        coords: Vec<Vec<usize>>,
    ) -> Self {
        let [kernel, stride, padding, dilation, output_padding] =
            [kernel, stride, padding, 1, 0].map(|value| vec![value; 3]);
        Self { kind, batch: 2, shape: shape.to_vec(), kernel, stride, padding, dilation, output_padding, coords }
    }

    pub fn tap_count(&self) -> usize {
        self.kernel.iter().product()
    }

    pub fn to_geometry(&self) -> Result<Geometry> {
        let geometry = match self.kind {
            LayerKind::Submanifold => Geometry::submanifold(&self.kernel),
            LayerKind::Strided | LayerKind::Inverse => Geometry::strided(&self.kernel, &self.stride, &self.padding),
            LayerKind::Transposed => Geometry::transposed(&self.kernel, &self.stride, &self.padding),
        }?;
        let geometry = geometry.with_dilation(&self.dilation)?.with_output_padding(&self.output_padding)?;
        Ok(if self.kind == LayerKind::Inverse { geometry.inverse() } else { geometry })
    }

    /// Builds the input sites, the output sites and the kernel map with the crate under test.
    pub fn build(&self, context: Context) -> Result<(Sites, Sites, KernelMap)> {
        let (sites, geometry) = (make_sites(context, &self.coords, self.batch, &self.shape)?, self.to_geometry()?);
        let (input, output) = match self.kind {
            LayerKind::Inverse => (sites.convolved(context, &geometry.inverse())?, sites),
            _ => (sites.clone(), sites.convolved(context, &geometry)?),
        };
        // With this channel count, the GPU sorts the rows of a table that has a few thousand or more.
        let map = KernelMap::tuned(context, &input, &output, &geometry, 1024)?;
        Ok((input, output, map))
    }

    fn get_axis_parameters(&self, axis: usize) -> [i64; 5] {
        [&self.shape, &self.kernel, &self.stride, &self.padding, &self.dilation].map(|values| values[axis] as i64)
    }

    fn compute_derived_shape(&self) -> Vec<i64> {
        let get_size = |axis| match (self.kind, self.get_axis_parameters(axis)) {
            (LayerKind::Submanifold, [n, ..]) => n,
            (LayerKind::Transposed, [n, k, s, p, _]) => (n - 1) * s - 2 * p + k + self.output_padding[axis] as i64,
            (_, [n, k, s, p, d]) => ((n + 2 * p - d * (k - 1) - 1) as f64 / s as f64).floor() as i64 + 1,
        };
        (0..self.shape.len()).map(get_size).collect()
    }

    /// Applies the kernel at every cell of the dense grids.
    pub fn build_reference(&self) -> DenseReference {
        let add_batch_axis = |shape: Vec<usize>| [vec![self.batch], shape].concat();
        let (base_grid, derived_grid) = (
            add_batch_axis(self.shape.clone()),
            add_batch_axis(self.compute_derived_shape().iter().map(|&size| size as usize).collect()),
        );
        let (iterated_grid, neighbor_grid) =
            if self.kind == LayerKind::Transposed { (&base_grid, &derived_grid) } else { (&derived_grid, &base_grid) };
        let mut cell_pairs = Vec::new();
        for cell in indices(iterated_grid.clone()) {
            for (tap, offset) in indices(self.kernel.clone()).into_iter().enumerate() {
                let get_position =
                    |axis: usize| match (self.get_axis_parameters(axis), cell[1 + axis] as i64, offset[axis] as i64) {
                        ([_, k, _, _, d], position, r) if self.kind == LayerKind::Submanifold => {
                            position + (r - k / 2) * d
                        }
                        ([_, _, s, p, d], position, r) => position * s - p + r * d,
                    };
                let neighbor: Vec<usize> = [cell[0]]
                    .into_iter()
                    .chain((0..self.shape.len()).map(|axis| get_position(axis) as usize))
                    .collect();
                if neighbor.iter().zip(neighbor_grid).all(|(position, size)| position < size) {
                    let (cell, neighbor) = (cell.clone(), IxDyn(&neighbor));
                    cell_pairs.push(if self.kind == LayerKind::Transposed {
                        (tap, cell, neighbor)
                    } else {
                        (tap, neighbor, cell)
                    });
                }
            }
        }

        let (mut occupied, mut active) =
            (ArrayD::from_elem(base_grid.clone(), false), ArrayD::from_elem(derived_grid.clone(), false));
        self.coords.iter().for_each(|site| occupied[&site[..]] = true);
        cell_pairs.iter().for_each(|(_, input_cell, output_cell)| active[output_cell] |= occupied[input_cell]);
        let outputs =
            active.indexed_iter().filter(|(_, is_active)| **is_active).map(|(cell, _)| cell.slice().to_vec()).collect();
        let coords = self.coords.clone();
        let (mut dense, center_tap) = (
            DenseReference {
                grids: [base_grid, derived_grid],
                inputs: coords.clone(),
                outputs,
                cell_pairs,
                center_tap: None,
            },
            self.find_center_tap(),
        );
        match self.kind {
            LayerKind::Submanifold => (dense.outputs, dense.center_tap) = (coords, center_tap),
            LayerKind::Inverse => {
                std::mem::swap(&mut dense.inputs, &mut dense.outputs);
                dense.grids.reverse();
                dense
                    .cell_pairs
                    .iter_mut()
                    .for_each(|(_, input_cell, output_cell)| std::mem::swap(input_cell, output_cell));
            }
            _ => {}
        }
        dense
    }

    fn find_center_tap(&self) -> Option<usize> {
        indices(self.kernel.clone())
            .into_iter()
            .position(|tap| tap.slice().iter().zip(&self.kernel).all(|(r, k)| *r == k / 2))
    }
}

pub struct DenseReference {
    grids: [Vec<usize>; 2],
    pub inputs: Vec<Vec<usize>>,
    pub outputs: Vec<Vec<usize>>,
    /// (tap, input cell, output cell), for every cell of the grids.
    cell_pairs: Vec<(usize, IxDyn, IxDyn)>,
    /// The center tap of a submanifold layer, which reads the output's row instead of the first row of its cell.
    center_tap: Option<usize>,
}

impl DenseReference {
    /// Returns the lowest input row index in each cell.
    fn build_input_grid(&self) -> ArrayD<Option<usize>> {
        let mut grid = ArrayD::from_elem(self.grids[0].clone(), None);
        self.inputs.iter().enumerate().rev().for_each(|(row, site)| grid[&site[..]] = Some(row));
        grid
    }

    /// Convolves the dense grid with an `[out, taps, in]` weight, and samples the result at the output sites.
    pub fn convolve(&self, features: &Array2<f64>, weight: &Array3<f64>) -> Array2<f64> {
        let (input, zero) = (self.build_input_grid(), ndarray::Array1::<f64>::zeros(weight.dim().0));
        let multiply_tap = |tap, row| weight.index_axis(Axis(1), tap).dot(&features.row(row));
        let mut output = ArrayD::from_elem(self.grids[1].clone(), zero);
        for (tap, input_cell, output_cell) in self.cell_pairs.iter().filter(|pair| Some(pair.0) != self.center_tap) {
            input[input_cell].inspect(|&row| output[output_cell] += &multiply_tap(*tap, row));
        }
        let mut rows =
            Array2::from_shape_fn((self.outputs.len(), weight.dim().0), |(row, c)| output[&self.outputs[row][..]][c]);
        for (row, mut accumulator) in rows.outer_iter_mut().enumerate() {
            self.center_tap.inspect(|&tap| accumulator += &multiply_tap(tap, row));
        }
        rows
    }

    /// Returns each (tap, output row, input row), sorted.
    pub fn list_pairs(&self) -> Vec<(usize, usize, usize)> {
        let (input, mut output) = (self.build_input_grid(), ArrayD::from_elem(self.grids[1].clone(), Vec::new()));
        self.outputs.iter().enumerate().for_each(|(row, site)| output[&site[..]].push(row));
        let mut pairs = Vec::new();
        for (tap, input_cell, output_cell) in &self.cell_pairs {
            let get_input_row = |row| if Some(*tap) == self.center_tap { Some(row) } else { input[input_cell] };
            pairs.extend(output[output_cell].iter().filter_map(|&row| Some((*tap, row, get_input_row(row)?))));
        }
        pairs.sort();
        pairs
    }
}

pub const ACTIVATIONS: [Activation; 13] = {
    use Activation::*;
    [None, Relu, LeakyRelu(0.1), Sigmoid, Gelu, GeluTanh, Silu, Tanh, Elu(0.5), Mish, Hardswish, Hardsigmoid, Softplus]
};

pub fn apply_activation(activation: Activation, value: f64) -> f64 {
    match activation {
        _ if value.is_nan() => value,
        Activation::None => value,
        Activation::Relu => value.max(0.0),
        Activation::LeakyRelu(slope) => value.max(slope * value),
        Activation::Sigmoid => 1.0 / (1.0 + (-value).exp()),
        Activation::Gelu => 0.5 * value * libm::erfc(-value / 2f64.sqrt()),
        Activation::GeluTanh => {
            let argument = (2.0 / std::f64::consts::PI).sqrt() * (value + 0.044715 * value.powi(3));
            0.5 * value * (1.0 + argument.tanh())
        }
        Activation::Silu => value / (1.0 + (-value).exp()),
        Activation::Tanh => value.tanh(),
        Activation::Elu(alpha) if value < 0.0 => alpha * value.exp_m1(),
        Activation::Elu(_) => value,
        Activation::Mish => value * value.exp().ln_1p().tanh(),
        Activation::Hardswish => value * ((value + 3.0).clamp(0.0, 6.0) / 6.0),
        Activation::Hardsigmoid => (value + 3.0).clamp(0.0, 6.0) / 6.0,
        Activation::Softplus if value > 20.0 => value,
        Activation::Softplus => value.exp().ln_1p(),
    }
}
