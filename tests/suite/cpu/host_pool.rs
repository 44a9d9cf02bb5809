//! The pool of host memory blocks.

use sparsevox::{Context, DType, HostPool, Result, Tensor};

trials! {
    cpu_only: pool_tensors_outlive_the_pool;
}

fn pool_tensors_outlive_the_pool() -> Result<()> {
    let (pool, shape) = (HostPool::new(64 << 20), [8 << 20]);
    let mut first = Tensor::zeros(&pool, DType::U8, &shape)?;
    first.as_slice_mut::<u8>()?.fill(1);
    drop(first);
    let second = Tensor::zeros(&Context::Cpu(&pool), DType::U8, &shape)?;
    drop(pool);
    assert!(second.as_slice::<u8>()?.iter().all(|&byte| byte == 0));
    Ok(())
}
