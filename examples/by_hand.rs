//! A sparse convolution composed from indice pairs, gather and scatter, and compared with the fused op.

use sparsevox::{Backend, Context, DType, Geometry, KernelMap, Result, Sites, Tensor, TensorView, indice_pairs, ops};

pub(crate) fn run(context: Context) -> Result<()> {
    // Four pixels of one 5 x 5 image, as (batch, y, x), with one channel.
    let coords = TensorView::new(&[0, 0, 0, 0, 1, 1, 0, 1, 2, 0, 4, 3], &[4, 3])?.copy_to(context)?;
    let features = TensorView::new(&[1.0f32, 10.0, 100.0, 1000.0], &[4, 1])?.copy_to(context)?;
    let geometry = Geometry::strided(&[3, 3], &[2, 2], &[1, 1])?;
    let input = Sites::new(context, coords.view()?, 1, &[5, 5])?;
    let output = input.convolved(context, &geometry)?;

    // With all weights equal to one, each tap adds its input rows to its output rows. Other weights need a matrix
    // multiplication between the gather and the scatter.
    let (pairs, counts) = indice_pairs(context, &input, &output, &geometry)?;
    let mut sums = Tensor::zeros(&context, DType::F32, &[output.len(), 1])?;
    for (tap, &pair_count) in counts.erased().to_host(context)?.as_slice::<i32>()?.iter().enumerate() {
        let pairs = pairs.erased().slice(1, tap..tap + 1)?.squeeze(1)?.slice(1, 0..pair_count as usize)?;
        let (input_indices, output_indices) = (pairs.slice(0, 0..1)?.squeeze(0)?, pairs.slice(0, 1..2)?.squeeze(0)?);
        let rows = ops::gather(context, features.erased(), input_indices)?;
        ops::scatter_add(context, rows.erased(), output_indices, sums.erased_mut()?)?;
        println!("tap {tap}: {pair_count} pairs");
    }

    let weight = TensorView::new(&[1.0f32; 9], &[1, 3, 3, 1])?.copy_to(context)?;
    let map = KernelMap::new(context, &input, &output, &geometry)?;
    let fused = ops::conv(context, features.erased(), weight.erased(), &map, &Default::default())?;
    let (sums, fused) = (sums.erased().to_host(context)?, fused.erased().to_host(context)?);
    println!("unfused {:?}\nfused   {:?}", sums.as_slice::<f32>()?, fused.as_slice::<f32>()?);
    assert_eq!(sums.as_slice::<f32>()?, fused.as_slice::<f32>()?);
    Ok(())
}

fn main() -> Result<()> {
    let backend = Backend::auto();
    println!("on {backend}");
    run(backend.context())
}
