//! Any text as a network's graph is rejected, or produces a network that `Engine::new` accepts.

#![no_main]

use libfuzzer_sys::fuzz_target;
use sparsevox::{DType, Device, Engine, Host, Network, Tensor, TensorMap};

fuzz_target!(|json: &str| {
    let mut tensors = TensorMap::default();
    for (key, shape) in [("w", &[4, 3, 3, 4][..]), ("d", &[4, 3, 3, 1]), ("m", &[4, 4]), ("v", &[4])] {
        tensors.insert(key, Tensor::zeros(&Host, DType::F32, shape).unwrap());
    }
    if let Ok(network) = Network::from_graph(json, tensors) {
        assert!(!network.outputs().is_empty());
        Engine::new(Device::Cpu, &network).unwrap();
    }
});
