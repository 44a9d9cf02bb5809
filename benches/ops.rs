//! Each public op on ten voxels and on a batch of LiDAR scans, on the CPU and on a GPU if there is one.
//!
//! `cargo bench --bench ops -- conv` runs those whose name contains `conv`. A convolution's items are its useful
//! floating-point operations.

#[path = "../examples/backbone/simulation.rs"]
mod simulation;

use std::{fmt, sync::LazyLock};

use divan::{Bencher, Divan, counter::ItemsCount};
use half::{bf16, f16};
use sparsevox::{
    Backend, BackwardMap, Context, DType, Device, Geometry, HostPool, KernelMap, Result, Sites, Tensor, TensorView,
    ops,
    ops::{
        Activation, BinaryOp, ChannelGroups, ChannelNorm, ChannelReduce, Epilogue, Expression, Normalization, Reduce,
        Term,
    },
    points::{self, Grid, Options},
};

const BATCH_SIZE: usize = 4;

/// One group with all channels of `Case::make_features`.
const ALL_CHANNELS: ChannelGroups = ChannelGroups { size: 32, stride: 1 };

fn main() {
    Divan::default().max_time(std::time::Duration::from_millis(500)).config_with_args().main();
}

/// An input on a device, with the maps of a submanifold and of a strided layer.
struct Case {
    backend: Backend,
    points: Tensor,
    sites: Sites,
    downsampled: Sites,
    submanifold_maps: (KernelMap, BackwardMap),
    strided_maps: (KernelMap, BackwardMap),
}

fn make_grid() -> Result<Grid> {
    Grid::new(&[0.05, 0.05, 0.1], &[0.0, -40.0, -3.0, 70.4, 40.0, 1.0])
}

fn make_submanifold() -> Result<Geometry> {
    Geometry::submanifold(&[3; 3])
}

fn make_strided() -> Result<Geometry> {
    Geometry::strided(&[3; 3], &[2; 3], &[1; 3])
}

impl Case {
    fn new(backend: Backend, is_small: bool) -> Result<Self> {
        let (context, scan) = (backend.context(), simulation::simulate_scan());
        let points = TensorView::new(&scan, &[scan.len() / 4, 4])?;
        let voxels = points::voxelize(Context::CPU, points, &make_grid()?, &Options::default())?;
        let cells = voxels.coords.as_slice::<i32>()?.as_chunks::<3>().0;
        let (points, cells, batch) = if is_small {
            (points.slice(0, 0..10)?, &cells[cells.len() - 10..], 1)
        } else {
            (points, cells, BATCH_SIZE)
        };
        let mut coords: Vec<_> =
            (0..batch as i32).flat_map(|sample| cells.iter().map(move |&[z, y, x]| [sample, z, y, x])).collect();
        // Data loaders shuffle each sample's rows.
        coords.chunks_mut(cells.len()).for_each(|sample| fastrand::Rng::with_seed(0).shuffle(sample));
        let coords = TensorView::new(coords.as_flattened(), &[coords.len(), 4])?.copy_to(context)?;

        let sites = Sites::new(context, coords.view()?, batch, &make_grid()?.shape())?;
        let downsampled = sites.convolved(context, &make_strided()?)?;
        let build_maps = |output, geometry| -> Result<_> {
            let map = KernelMap::new(context, &sites, output, &geometry)?;
            Ok((map.clone(), BackwardMap::new(context, &map)?))
        };
        let (submanifold_maps, strided_maps) =
            (build_maps(&sites, make_submanifold()?)?, build_maps(&downsampled, make_strided()?)?);
        Ok(Self { points: points.copy_to(context)?, backend, sites, downsampled, submanifold_maps, strided_maps })
    }

    fn context(&self) -> Context<'_> {
        static POOL: std::sync::LazyLock<HostPool> = std::sync::LazyLock::new(|| HostPool::new(512 << 20));
        if let Backend::Gpu(gpu) = &self.backend { gpu.into() } else { Context::Cpu(&*POOL) }
    }
    fn make_random_tensor(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let mut rng = fastrand::Rng::with_seed(0);
        let values = (0..shape.iter().product()).map(|_| rng.f32() - 0.5);
        let tensor = match dtype {
            DType::F16 => Tensor::from_vec(values.map(f16::from_f32).collect(), shape),
            DType::BF16 => Tensor::from_vec(values.map(bf16::from_f32).collect(), shape),
            _ => Tensor::from_vec(values.collect(), shape),
        }?;
        tensor.erased().copy_to(self.context())
    }

    /// Returns 32 random f32 channels for each site.
    fn make_features(&self, sites: &Sites) -> Result<Tensor> {
        self.make_random_tensor(DType::F32, &[sites.len(), 32])
    }

    /// Returns a random target row for each site, and the target row count, which is a quarter of the site count.
    fn make_index(&self) -> Result<(Tensor, usize)> {
        let (mut rng, row_count) = (fastrand::Rng::with_seed(0), self.sites.len().div_ceil(4));
        let index = (0..self.sites.len()).map(|_| rng.i32(0..row_count as i32)).collect();
        Ok((Tensor::from_vec(index, &[self.sites.len()])?.erased().copy_to(self.context())?, row_count))
    }

    /// Returns the sites after three strided layers, where a detector converts to a dense tensor.
    fn build_coarse_sites(&self) -> Result<Sites> {
        self.downsampled.convolved(self.context(), &make_strided()?)?.convolved(self.context(), &make_strided()?)
    }

    fn measure<T>(&self, bencher: Bencher, mut op: impl FnMut() -> Result<T>) -> Result<()> {
        // The first call compiles the kernels.
        op()?;
        bencher.bench_local(|| op().and_then(|_| self.context().synchronize()).unwrap());
        Ok(())
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {} voxels", self.context().device(), self.sites.len())
    }
}

fn list_cases() -> impl Iterator<Item = &'static Case> {
    static CASES: LazyLock<Vec<Case>> = LazyLock::new(|| {
        let gpu = Some(Backend::auto().context().device()).filter(|&device| device != Device::Cpu);
        let inputs = [Device::Cpu].into_iter().chain(gpu).flat_map(|device| [(device, true), (device, false)]);
        inputs.map(|(device, is_small)| Case::new(Backend::new(device)?, is_small)).collect::<Result<_>>().unwrap()
    });
    CASES.iter()
}

/// A submanifold layer with equal input and output channel counts.
struct Layer(&'static Case, DType, usize);

impl Layer {
    fn all() -> impl Iterator<Item = Self> {
        let configurations = [16, 64, 128]
            .into_iter()
            .flat_map(|channel_count| [DType::F32, DType::F16, DType::BF16].map(|d| (d, channel_count)));
        list_cases().flat_map(move |case| {
            configurations.clone().map(move |(dtype, channel_count)| Self(case, dtype, channel_count))
        })
    }

    /// Measures `op(context, features, weight)`.
    fn measure(&self, bencher: Bencher, op: impl Fn(Context, TensorView, TensorView) -> Result<Tensor>) {
        let &Self(case, dtype, channel_count) = self;
        let [features, weight] = [&[case.sites.len(), channel_count][..], &[channel_count, 27, channel_count]]
            .map(|s| case.make_random_tensor(dtype, s).unwrap());
        let bencher =
            bencher.counter(ItemsCount::new(2 * case.submanifold_maps.1.pairs() * channel_count * channel_count));
        case.measure(bencher, || op(case.context(), features.erased(), weight.erased())).unwrap();
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {} of {}", self.0, self.2, self.1)
    }
}

#[divan::bench(args = Layer::all())]
fn conv(bencher: Bencher, layer: &Layer) {
    layer.measure(bencher, |context, x, weight| {
        ops::conv(context, x, weight, &layer.0.submanifold_maps.0, &Default::default())
    });
}

#[divan::bench(args = Layer::all())]
fn conv_with_gelu(bencher: Bencher, layer: &Layer) {
    let epilogue = Epilogue { activation: Activation::Gelu, ..Epilogue::default() };
    layer.measure(bencher, |context, x, weight| ops::conv(context, x, weight, &layer.0.submanifold_maps.0, &epilogue));
}

#[divan::bench(args = Layer::all())]
fn conv_input_gradient(bencher: Bencher, layer: &Layer) {
    layer.measure(bencher, |context, x, weight| {
        ops::conv_input_gradient(context, x, weight, &layer.0.submanifold_maps.1)
    });
}

#[divan::bench(args = Layer::all())]
fn conv_weight_gradient(bencher: Bencher, layer: &Layer) {
    layer.measure(bencher, |context, x, _| ops::conv_weight_gradient(context, x, x, &layer.0.submanifold_maps.1));
}

/// Each `name { setup } op;` is a benchmark of `op` on every case.
macro_rules! benches {
    ($case:ident, $context:ident; $($name:ident { $($setup:tt)* } $op:expr;)*) => {$(
        #[divan::bench(args = list_cases())]
        fn $name(bencher: Bencher, $case: &Case) {
            let run = || {
                let $context = $case.context();
                $($setup)*
                $case.measure(bencher, || $op)
            };
            run().unwrap();
        }
    )*};
}

benches! {
    case, context;
    voxelize { let grid = make_grid()?; } points::voxelize(context, case.points.erased(), &grid, &Options::default());
    voxelize_dynamic { let grid = make_grid()?; }
        points::voxelize_dynamic(context, case.points.erased(), &grid, Reduce::Mean, None);

    sites_new { let shape = case.sites.shape(); }
        Sites::new(context, case.sites.coords().view()?, case.sites.batch(), &shape);
    sites_convolved {} case.sites.convolved(context, &make_strided()?);
    sites_union {} Sites::union(context, &[&case.sites, &case.sites]);
    sites_rows_of {} case.sites.rows_of(context, &case.sites);
    map_submanifold {} KernelMap::new(context, &case.sites, &case.sites, &make_submanifold()?);
    map_strided {} KernelMap::new(context, &case.sites, &case.downsampled, &make_strided()?);
    map_inverse {} KernelMap::new(context, &case.downsampled, &case.sites, &make_strided()?.inverse());
    map_from_pairs {
        let (pairs, counts) = sparsevox::indice_pairs(context, &case.sites, &case.sites, &make_submanifold()?)?;
    } KernelMap::from_pairs(context, pairs.view()?, counts.view()?, case.sites.len(), case.sites.len());
    indice_pairs {} sparsevox::indice_pairs(context, &case.sites, &case.sites, &make_submanifold()?);
    backward_submanifold {} BackwardMap::new(context, &case.submanifold_maps.0);
    backward_strided {} BackwardMap::new(context, &case.strided_maps.0);

    pool { let x = case.make_features(&case.sites)?; }
        ops::pool(context, x.erased(), &case.strided_maps.0, Reduce::Max);
    pool_gradient {
        let (x, (map, backward)) = (case.make_features(&case.sites)?, &case.strided_maps);
        let y = ops::pool(context, x.erased(), map, Reduce::Max)?;
    } ops::pool_gradient(context, y.erased(), x.erased(), y.erased(), map, backward, Reduce::Max);
    batch_norm {
        let x = case.make_features(&case.sites)?;
        let normalization = Normalization { relu: true, ..Default::default() };
    } ops::batch_norm(context, x.erased(), &normalization, None);
    batch_norm_gradient {
        let x = case.make_features(&case.sites)?;
        let (y, statistics) = ops::batch_norm(context, x.erased(), &Normalization::default(), None)?;
    } ops::batch_norm_gradient(context, y.erased(), x.erased(), statistics.erased(), true, DType::F32);
    sum_rows { let x = case.make_features(&case.sites)?; } ops::sum_rows(context, x.erased());
    gather { let (x, (index, _)) = (case.make_features(&case.sites)?, case.make_index()?); }
        ops::gather(context, x.erased(), index.erased());
    scatter { let (x, (index, row_count)) = (case.make_features(&case.sites)?, case.make_index()?); }
        ops::scatter(context, x.erased(), index.erased(), row_count, Reduce::Max);
    scatter_add {
        let (x, (index, row_count)) = (case.make_features(&case.sites)?, case.make_index()?);
        let mut sums = Tensor::zeros(&context, DType::F32, &[row_count, 32])?;
    } ops::scatter_add(context, x.erased(), index.erased(), sums.erased_mut()?);
    scatter_gradient {
        let (x, (index, row_count)) = (case.make_features(&case.sites)?, case.make_index()?);
        let y = ops::scatter(context, x.erased(), index.erased(), row_count, Reduce::Max)?;
    } ops::scatter_gradient(context, y.erased(), x.erased(), index.erased(), y.erased(), Reduce::Max);

    gated_residual {
        let [x, gate, mut output] = [(); 3].map(|()| case.make_features(&case.sites).unwrap());
        let (activation, multiply) = (Term::Activation(Activation::Silu, 1), Term::Binary(BinaryOp::Multiply, 0, 2));
        let terms = [Term::Operand(0), Term::Operand(1), activation, multiply, Term::Binary(BinaryOp::Add, 0, 3)];
        let expression = Expression { terms: terms.map(|term| (term, DType::F32)).into() };
    } ops::evaluate_into(context, &expression, &[x.erased().into(), gate.erased().into()], output.erased_mut()?);
    channel_argmax { let x = case.make_features(&case.sites)?; }
        ops::reduce_channels(context, x.erased(), ALL_CHANNELS, ChannelReduce::Argmax);
    layer_norm {
        let (x, vector) = (case.make_features(&case.sites)?, case.make_random_tensor(DType::F32, &[32])?);
        let affine = Some([vector.erased(); 2]);
    } ops::normalize_channels(context, x.erased(), ALL_CHANNELS, ChannelNorm::Layer, 1e-5, affine, Activation::None);
    softmax { let x = case.make_features(&case.sites)?; }
        ops::normalize_channels(context, x.erased(), ALL_CHANNELS, ChannelNorm::Softmax, 0.0, None, Activation::None);

    to_dense { let sites = case.build_coarse_sites()?; let x = case.make_features(&sites)?; }
        ops::to_dense(context, x.erased(), &sites, true);
    sample_dense {
        let sites = case.build_coarse_sites()?;
        let dense = ops::to_dense(context, case.make_features(&sites)?.erased(), &sites, false)?;
    } ops::sample_dense(context, dense.erased(), &sites);
    occupied {
        let sites = case.build_coarse_sites()?;
        let dense = ops::to_dense(context, case.make_features(&sites)?.erased(), &sites, false)?;
    } ops::occupied(context, dense.erased());
}
