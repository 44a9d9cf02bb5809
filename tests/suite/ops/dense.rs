//! Conversion between sparse and dense tensors.

use sparsevox::{Context, Result, ops};

use crate::support::{
    sites::make_sites,
    tensors::{download, to_f64, upload},
};

trials! {
    cpu_and_gpu: dense_conversion_round_trips;
}

fn dense_conversion_round_trips(context: Context) -> Result<()> {
    let sites = make_sites(context, &[vec![1, 0, 1], vec![0, 1, 0], vec![1, 0, 1], vec![0, 0, 0]], 3, &[2, 2])?;
    let features = upload(context, &[1f32, 2.0, 0.0, 4.0, 5.0, 6.0, 0.0, 0.0], &[4, 2])?;
    let (channels_first, channels_last) = (
        ops::to_dense(context, features.erased(), &sites, true)?,
        ops::to_dense(context, features.erased(), &sites, false)?,
    );
    let make_expected = |cells: [usize; 3]| {
        (0..24).map(move |index| cells.iter().position(|&cell| cell == index).map_or(0.0, |i| [1.0, 2.0, 4.0][i]))
    };
    assert_eq!(to_f64(context, &channels_first)?, make_expected([9, 13, 6]).collect::<Vec<_>>());
    assert_eq!(to_f64(context, &channels_last)?, make_expected([10, 11, 5]).collect::<Vec<_>>());
    for dense in [channels_first.permute(&[0, 2, 3, 1])?, channels_last] {
        assert_eq!(
            to_f64(context, &ops::sample_dense(context, dense.erased(), &sites)?)?,
            [1.0, 2.0, 0.0, 4.0, 0.0, 0.0, 0.0, 0.0]
        );
        assert_eq!(download::<i32>(context, ops::occupied(context, dense.erased())?.erased())?, [0, 1, 0, 1, 0, 1]);
    }
    Ok(())
}
