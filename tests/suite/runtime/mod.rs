//! The CUDA driver, NVRTC, devices and streams.

mod device;
mod driver;
mod mocks;
mod nvrtc;
mod streams;

child_trials!(device, driver, nvrtc, streams);
