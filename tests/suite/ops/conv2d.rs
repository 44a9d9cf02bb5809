//! Dense 2D convolution.

use fastrand::Rng;
use ndarray::{Array4, ArrayView4, s};
use sparsevox::{
    Context, DType, Result, Tensor,
    ops::{self, Activation, Conv2dWeight, Epilogue, Window2d},
};

use crate::support::{
    assertions::{assert_close, assert_error_contains},
    gpu::select_conv_dtype,
    tensors::{download_bytes, make_random_values, to_device, to_f64},
};

trials! {
    with_seeds: random_windows_match_the_reference, random_windows_of_aligned_16_bit_layers_match_the_reference;
    cpu_and_gpu: strided_and_padded_layers_match_the_reference, pointwise_layers_match_the_reference,
        transposed_layers_match_the_reference, grouped_layers_match_the_reference, narrow_layers_match_the_reference,
        many_tiles_match_the_reference, strided_views_match_contiguous_ones, non_finite_input_stays_in_its_window_and_group,
        infinite_weight_times_zero_is_nan, infinite_input_gives_infinite_outputs,
        empty_batch_gives_an_empty_output, invalid_arguments_are_errors;
    cpu_only: result_is_independent_of_the_thread_count, invalid_windows_are_errors;
}

#[derive(Clone, Debug)]
struct Case {
    dtype: DType,
    /// The batch size, height and width of the input.
    images: [usize; 3],
    window: Window2d,
    group_c_in: usize,
    group_widths: Vec<usize>,
    /// The channels before and after the slices that hold the input, the residual and the output.
    margin: usize,
}

fn make_same_window(kernel: usize) -> Window2d {
    Window2d { padding: [[kernel / 2; 2]; 2], ..Window2d::new([kernel; 2]) }
}

fn make_transposed_window(kernel: usize, stride: usize) -> Window2d {
    Window2d { transposed: true, stride: [stride; 2], ..Window2d::new([kernel; 2]) }
}

/// The padding covers the kernel, and the transposed padding is less than half of it, so any input size is valid.
pub(super) fn make_random_window(rng: &mut Rng) -> Window2d {
    let [kernel, stride, dilation] = [4, 3, 2].map(|max| [rng.usize(1..=max), rng.usize(1..=max)]);
    let transposed = rng.bool();
    let padding = [0, 1].map(|axis| match (kernel[axis] - 1) * dilation[axis] {
        reach if transposed => [rng.usize(..=reach / 2), rng.usize(..=reach / 2)],
        reach => [reach / 2 + rng.usize(..2), reach.div_ceil(2) + rng.usize(..2)],
    });
    let output_padding = [0, 1].map(|axis| if transposed { rng.usize(..stride[axis].max(dilation[axis])) } else { 0 });
    Window2d { kernel, stride, dilation, padding, transposed, output_padding }
}

impl Case {
    fn new(dtype: DType, images: [usize; 3], window: Window2d, group_c_in: usize, group_widths: &[usize]) -> Self {
        Self { dtype, images, window, group_c_in, group_widths: group_widths.to_vec(), margin: 8 }
    }

    /// Returns an input in which some rectangles of pixels are zero, and a weight.
    fn make_operands(&self, rng: &mut Rng) -> [Array4<f64>; 2] {
        let ([batch_size, height, width], [kernel_height, kernel_width]) = (self.images, self.window.kernel);
        let c_in = self.group_c_in * self.group_widths.len() + 2 * self.margin;
        let mut input = make_random_values(rng, self.dtype, (batch_size, height, width, c_in));
        input.slice_mut(s![.., height / 3..height * 3 / 4, width / 2.., ..]).fill(0.0);
        let c_out = self.group_widths.iter().sum();
        [input, make_random_values(rng, self.dtype, (c_out, kernel_height, kernel_width, self.group_c_in))]
    }

    fn pack(&self, context: Context, weight: &Array4<f64>) -> Result<Conv2dWeight> {
        let weight = to_device(context, self.dtype, weight)?;
        Conv2dWeight::pack(context, weight.erased(), self.window, &self.group_widths)
    }

    /// Slides the window over the input, or over the output if it is transposed.
    fn convolve(&self, input: ArrayView4<f64>, weight: &Array4<f64>) -> Result<Array4<f64>> {
        let ([batch_size, height, width], window) = (self.images, self.window);
        let output_shape = window.infer_output_shape([height, width])?;
        let (coarse, fine) =
            if window.transposed { ([height, width], output_shape) } else { (output_shape, [height, width]) };
        let groups: Vec<_> = self.group_widths.iter().enumerate().flat_map(|(group, &len)| vec![group; len]).collect();
        let mut output = Array4::zeros((batch_size, output_shape[0], output_shape[1], groups.len()));
        let (weights, tap_count) = (weight.as_slice().unwrap(), window.kernel[0] * window.kernel[1]);
        for (sample, y, x, tap) in ndarray::indices((batch_size, coarse[0], coarse[1], tap_count)) {
            let (center, offset) = ([y, x], [tap / window.kernel[1], tap % window.kernel[1]]);
            let neighbor = [0, 1].map(|axis| {
                (center[axis] * window.stride[axis] + offset[axis] * window.dilation[axis])
                    .wrapping_sub(window.padding[axis][0])
            });
            if neighbor[0] >= fine[0] || neighbor[1] >= fine[1] {
                continue;
            }
            let (from, to) = if window.transposed { (center, neighbor) } else { (neighbor, center) };
            let values = input.slice(s![sample, from[0], from[1], ..]).to_slice().unwrap();
            for (channel, group) in groups.iter().enumerate() {
                let weights = &weights[(channel * tap_count + tap) * self.group_c_in..][..self.group_c_in];
                let products = weights.iter().zip(&values[group * self.group_c_in..]).map(|(a, b)| a * b);
                output[[sample, to[0], to[1], channel]] += products.sum::<f64>();
            }
        }
        Ok(output)
    }

    /// Checks the layer without an epilogue, and then between channel slices with one.
    fn check(mut self, context: Context, rng: &mut Rng) -> Result<()> {
        self.dtype = select_conv_dtype(context, self.dtype);
        let (dtype, margin, label) = (self.dtype, self.margin, format!("{self:?}"));
        let [input, weight] = self.make_operands(rng);
        let packed = self.pack(context, &weight)?;
        let [input_channels, output_channels] = packed.channels().map(|count| margin..margin + count);
        let sums = self.convolve(input.slice(s![.., .., .., input_channels.clone()]), &weight)?;
        let input = to_device(context, dtype, &input)?.slice(3, input_channels)?;
        let contiguous = input.erased().copy_to(context)?;
        assert_close(
            context,
            &label,
            &ops::conv2d(context, contiguous.erased(), &packed, &Epilogue::default())?,
            &sums,
            1.0,
        );

        let (batch_size, height, width, c_out) = sums.dim();
        let [scale, shift] = [(); 2].map(|()| make_random_values(rng, dtype, c_out));
        let residual = make_random_values(rng, dtype, (batch_size, height, width, c_out + margin));
        let mut expected = make_random_values(rng, dtype, (batch_size, height, width, c_out + 2 * margin));
        let mut output = to_device(context, dtype, &expected)?;
        let values = (sums * &scale + &shift + residual.slice(s![.., .., .., margin..])).mapv(|x| x.max(0.25 * x));
        expected.slice_mut(s![.., .., .., output_channels.clone()]).assign(&values);
        let (scale, shift) = (to_device(context, dtype.accumulator(), &scale)?, to_device(context, dtype, &shift)?);
        let residual = to_device(context, dtype, &residual)?.slice(3, output_channels.clone())?;
        let epilogue = Epilogue {
            scale: Some(scale.erased()),
            shift: Some(shift.erased()),
            residual: Some(residual.erased()),
            activation: Activation::LeakyRelu(0.25),
            ..Epilogue::default()
        };
        ops::conv2d_into(context, input.erased(), &packed, &epilogue, output.erased_mut()?.slice(3, output_channels)?)?;
        assert_close(context, &format!("{label} with an epilogue"), &output, &expected, 1.0);
        Ok(())
    }
}

fn check_cases(context: Context, cases: impl IntoIterator<Item = Case>) -> Result<()> {
    cases.into_iter().try_for_each(|case| case.check(context, &mut Rng::with_seed(0)))
}

fn random_windows_match_the_reference(context: Context, rng: &mut Rng) -> Result<()> {
    let (dtype, images) = (*rng.choice(DType::FLOATS).unwrap(), [2, 12, 12].map(|max| rng.usize(1..=max)));
    let group_widths: Vec<_> = (0..rng.choice([1, 1, 2, 3]).unwrap()).map(|_| rng.usize(1..40)).collect();
    let case = Case::new(dtype, images, make_random_window(rng), rng.usize(1..40), &group_widths);
    Case { margin: rng.usize(..4), ..case }.check(context, rng)
}

fn random_windows_of_aligned_16_bit_layers_match_the_reference(context: Context, rng: &mut Rng) -> Result<()> {
    let (dtype, images) = (rng.choice([DType::F16, DType::BF16]).unwrap(), [2, 20, 12].map(|max| rng.usize(1..=max)));
    let group_widths: Vec<_> = (0..rng.usize(1..=2)).map(|_| 8 * rng.usize(1..20)).collect();
    Case::new(dtype, images, make_random_window(rng), 8 * rng.usize(2..12), &group_widths).check(context, rng)
}

fn strided_and_padded_layers_match_the_reference(context: Context) -> Result<()> {
    let window = make_same_window(3);
    check_cases(
        context,
        [
            Case::new(DType::F16, [2, 19, 11], window, 128, &[128]),
            Case::new(DType::BF16, [1, 17, 18], Window2d { stride: [2, 2], ..window }, 64, &[256]),
            Case::new(DType::F16, [1, 9, 9], Window2d { dilation: [3, 2], ..window }, 256, &[64]),
            Case::new(DType::F16, [1, 9, 10], make_same_window(7), 16, &[32]),
            Case::new(DType::F16, [1, 9, 10], window, 24, &[48]),
            Case::new(DType::BF16, [1, 9, 10], window, 70, &[72]),
            Case::new(DType::F16, [1, 20, 10], Window2d { stride: [9, 9], ..window }, 16, &[32]),
            Case::new(DType::F32, [2, 13, 10], window, 72, &[150]),
            Case::new(DType::F32, [1, 8, 7], Window2d { padding: [[0, 3], [2, 0]], ..window }, 35, &[37, 50]),
            Case::new(DType::F64, [1, 7, 6], window, 32, &[33]),
        ],
    )
}

fn pointwise_layers_match_the_reference(context: Context) -> Result<()> {
    let window = make_same_window(1);
    check_cases(
        context,
        [
            Case::new(DType::F16, [2, 13, 11], window, 512, &[72]),
            Case::new(DType::BF16, [1, 1, 700], window, 96, &[384]),
            Case::new(DType::F16, [1, 1, 1], window, 64, &[20]),
            Case::new(DType::F32, [3, 1, 50], window, 5, &[70]),
        ],
    )
}

fn transposed_layers_match_the_reference(context: Context) -> Result<()> {
    let overlapping = Window2d { padding: [[1, 1]; 2], output_padding: [1, 1], ..make_transposed_window(3, 2) };
    check_cases(
        context,
        [
            Case::new(DType::F16, [2, 9, 10], make_transposed_window(2, 2), 128, &[256]),
            Case::new(DType::F16, [1, 5, 9], make_transposed_window(1, 1), 64, &[64]),
            Case::new(DType::BF16, [1, 9, 5], overlapping, 64, &[32]),
            // Some output pixels have no tap.
            Case::new(DType::F16, [1, 4, 3], make_transposed_window(2, 3), 32, &[32]),
            Case::new(DType::F32, [1, 1, 1], make_transposed_window(2, 4), 8, &[8]),
            Case::new(DType::F32, [1, 6, 5], make_transposed_window(3, 1), 32, &[32]),
        ],
    )
}

fn grouped_layers_match_the_reference(context: Context) -> Result<()> {
    check_cases(
        context,
        [
            Case::new(DType::F16, [2, 9, 10], make_same_window(7), 1, &[1; 48]),
            Case::new(DType::F32, [1, 9, 10], Window2d { stride: [2, 1], ..make_same_window(3) }, 1, &[1; 7]),
            Case::new(DType::BF16, [1, 4, 5], make_transposed_window(4, 2), 1, &[1; 8]),
            Case::new(DType::F64, [1, 6, 5], make_same_window(3), 1, &[2; 5]),
            Case::new(DType::F16, [1, 6, 5], make_same_window(3), 4, &[4; 8]),
            Case::new(DType::F16, [1, 10, 9], make_same_window(3), 64, &[160, 8, 64]),
            Case::new(DType::F16, [1, 6, 5], make_same_window(3), 20, &[40, 40]),
        ],
    )
}

fn narrow_layers_match_the_reference(context: Context) -> Result<()> {
    let window = make_same_window(3);
    check_cases(
        context,
        [
            Case::new(DType::F16, [2, 37, 33], window, 64, &[1, 2, 3, 2, 10]),
            Case::new(DType::BF16, [1, 9, 40], Window2d { dilation: [2, 3], ..window }, 144, &[3]),
            Case::new(DType::F32, [1, 17, 31], window, 20, &[2, 1]),
            Case::new(DType::F64, [1, 6, 7], make_same_window(5), 9, &[1, 2]),
            Case::new(DType::F16, [1, 20, 30], make_same_window(1), 32, &[3, 5]),
        ],
    )
}

/// These images select the largest tiles, and give each block of a persistent kernel several.
fn many_tiles_match_the_reference(context: Context) -> Result<()> {
    check_cases(
        context,
        [
            Case::new(DType::F16, [1, 80, 40], make_same_window(3), 16, &[16; 20]),
            Case::new(DType::F16, [250, 38, 1], make_same_window(3), 16, &[104]),
            Case::new(DType::F16, [130, 20, 16], make_same_window(3), 16, &[8]),
            Case::new(DType::F16, [130, 2, 30], make_same_window(3), 16, &[8]),
            Case::new(DType::BF16, [1, 1, 33_000], make_same_window(1), 16, &[8]),
        ],
    )
}

fn strided_views_match_contiguous_ones(context: Context) -> Result<()> {
    let case = Case { margin: 0, ..Case::new(DType::F32, [2, 5, 6], make_same_window(3), 4, &[9]) };
    let [input, weight] = case.make_operands(&mut Rng::with_seed(0));
    let (packed, expected) = (case.pack(context, &weight)?, case.convolve(input.view(), &weight)?);
    let channels_first = to_device(context, case.dtype, &input.permuted_axes([0, 3, 1, 2]))?;
    let mut output = Tensor::zeros(&context, case.dtype, &[2, 9, 5, 6])?.permute(&[0, 2, 3, 1])?;
    let input = channels_first.erased().permute(&[0, 2, 3, 1])?;
    ops::conv2d_into(context, input, &packed, &Epilogue::default(), output.erased_mut()?)?;
    assert_close(context, "channels first", &output, &expected, 1.0);
    Ok(())
}

fn non_finite_input_stays_in_its_window_and_group(context: Context) -> Result<()> {
    for (dtype, c_in, width) in
        [(DType::F16, 48, 32), (DType::F16, 72, 40), (DType::F16, 16, 2), (DType::F32, 36, 40), (DType::F32, 1, 1)]
    {
        let case = Case { margin: 0, ..Case::new(dtype, [1, 9, 8], make_same_window(3), c_in, &[width; 2]) };
        let [mut input, weight] = case.make_operands(&mut Rng::with_seed(0));
        (input[[0, 2, 3, c_in]], input[[0, 7, 6, 0]]) = (f64::NAN, f64::INFINITY);
        let (packed, expected) = (case.pack(context, &weight)?, case.convolve(input.view(), &weight)?);
        let output = ops::conv2d(context, to_device(context, dtype, &input)?.erased(), &packed, &Epilogue::default())?;
        let is_finite: Vec<_> = to_f64(context, &output)?.into_iter().map(f64::is_finite).collect();
        assert_eq!(is_finite, expected.iter().map(|value| value.is_finite()).collect::<Vec<_>>(), "{case:?}");
    }
    Ok(())
}

fn infinite_input_gives_infinite_outputs(context: Context) -> Result<()> {
    let case = Case::new(DType::F32, [1, 4, 4], Window2d::new([3, 3]), 32, &[32]);
    let packed = case.pack(context, &Array4::ones((32, 3, 3, 32)))?;
    let mut input = Array4::ones((1, 4, 4, 32));
    input[[0, 1, 1, 0]] = f64::INFINITY;
    let output = ops::conv2d(context, to_device(context, case.dtype, &input)?.erased(), &packed, &Epilogue::default())?;
    assert_eq!(to_f64(context, &output)?, [f64::INFINITY; 4 * 32]);
    Ok(())
}

fn infinite_weight_times_zero_is_nan(context: Context) -> Result<()> {
    let case = Case::new(DType::F32, [1, 4, 4], Window2d::new([3, 3]), 32, &[32]);
    let packed = case.pack(context, &Array4::from_elem((32, 3, 3, 32), f64::INFINITY))?;
    let input = Tensor::zeros(&context, case.dtype, &[1, 4, 4, 32])?;
    let output = ops::conv2d(context, input.erased(), &packed, &Epilogue::default())?;
    assert!(to_f64(context, &output)?.into_iter().all(f64::is_nan));
    Ok(())
}

fn empty_batch_gives_an_empty_output(context: Context) -> Result<()> {
    let case = Case::new(DType::F16, [0, 4, 5], Window2d::new([3, 3]), 16, &[32]);
    let (packed, input) =
        (case.pack(context, &Array4::zeros((32, 3, 3, 16)))?, Tensor::zeros(&context, case.dtype, &[0, 4, 5, 16])?);
    assert_eq!(ops::conv2d(context, input.erased(), &packed, &Epilogue::default())?.shape(), [0, 2, 3, 32]);
    Ok(())
}

fn result_is_independent_of_the_thread_count() -> Result<()> {
    for window in [make_same_window(3), make_transposed_window(3, 2)] {
        let case = Case { margin: 0, ..Case::new(DType::F32, [2, 31, 29], window, 40, &[48]) };
        let [input, weight] = case.make_operands(&mut Rng::with_seed(0));
        let (input, packed) = (to_device(Context::CPU, case.dtype, &input)?, case.pack(Context::CPU, &weight)?);
        let [serial, parallel] = [1, 5].map(|thread_count| {
            rayon::ThreadPoolBuilder::new().num_threads(thread_count).build().unwrap().install(|| {
                let output = ops::conv2d(Context::CPU, input.erased(), &packed, &Epilogue::default())?;
                download_bytes(Context::CPU, output.erased())
            })
        });
        assert!(serial? == parallel?, "{window:?}");
    }
    Ok(())
}

fn invalid_arguments_are_errors(context: Context) -> Result<()> {
    let (window, make_zeros) = (Window2d::new([3, 3]), |dtype, shape: &[usize]| Tensor::zeros(&context, dtype, shape));
    let weight = make_zeros(DType::F32, &[4, 3, 3, 2])?;
    let pack = |window, group_widths: &[usize]| Conv2dWeight::pack(context, weight.erased(), window, group_widths);
    assert_error_contains(pack(Window2d::new([3, 2]), &[4]), &["weight", "[_, 3, 2, _]"]);
    assert_error_contains(pack(Window2d::new([65, 64]), &[4]), &["kernel", "4096 taps"]);
    for group_widths in [&[][..], &[4, 0], &[1, 2], &[usize::MAX, 5]] {
        assert_error_contains(pack(window, group_widths), &["group_widths", "sum is 4"]);
    }
    let packed = pack(window, &[1, 3])?;
    let run = |input: Tensor, epilogue: &Epilogue| ops::conv2d(context, input.erased(), &packed, epilogue);
    let (input, identity) = (make_zeros(DType::F32, &[1, 3, 3, 4])?, Epilogue::default());
    assert_error_contains(run(make_zeros(DType::F32, &[1, 3, 3, 2])?, &identity), &["input", "[_, _, _, 4]"]);
    assert_error_contains(run(make_zeros(DType::F32, &[3, 3, 4])?, &identity), &["input", "[3, 3, 4]"]);
    assert_error_contains(run(make_zeros(DType::F16, &[1, 3, 3, 4])?, &identity), &["input", "float32"]);
    assert_error_contains(run(make_zeros(DType::F32, &[1, 2, 3, 4])?, &identity), &["input", "[2, 3]"]);
    let epilogue = Epilogue { residual: Some(input.erased()), ..identity };
    assert_error_contains(run(input.clone(), &epilogue), &["residual", "[1, 1, 1, 4]"]);
    assert_error_contains(run(input.clone(), &Epilogue { bias: Some(input.erased()), ..identity }), &["bias", "[4]"]);
    assert_eq!(to_f64(context, &run(input, &identity)?)?, [0.0; 4]);
    Ok(())
}

fn invalid_windows_are_errors() -> Result<()> {
    let (window, transposed) = (Window2d::new([3, 3]), make_transposed_window(3, 2));
    for (name, window) in [
        ("kernel", Window2d::new([0, 1])),
        ("stride", Window2d { stride: [1, usize::MAX], ..window }),
        ("stride", make_transposed_window(1, 65)),
        ("dilation", Window2d { dilation: [1 << 16, 1], ..Window2d::new([1 << 16, 1]) }),
        ("padding", Window2d { padding: [[0, 0], [1, usize::MAX]], ..window }),
        ("output_padding", Window2d { output_padding: [1, 0], ..window }),
        ("output_padding", Window2d { output_padding: [0, 2], ..transposed }),
        ("input", Window2d { padding: [[9, 9]; 2], ..transposed }),
    ] {
        assert_error_contains(window.infer_output_shape([5, 5]), &[&format!("{name}: expected")]);
    }
    assert_error_contains(window.infer_output_shape([usize::MAX, 3]), &["input"]);
    assert_error_contains(transposed.infer_output_shape([1 << 15, 1 << 14]), &["output", "pixels"]);
    let window = Window2d { padding: [[1, 1], [0, 2]], dilation: [1, 2], output_padding: [1, 0], ..transposed };
    assert_eq!(window.infer_output_shape([5, 6])?, [10, 13]);
    Ok(())
}
