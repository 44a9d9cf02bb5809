// The mock libcuda, in which GPU 0 has compute capability 99.9. No real NVRTC on the host supports that.
#define cuDeviceGetAttribute get_listed_attribute
#include "mock_libcuda.c"
#undef cuDeviceGetAttribute

int cuDeviceGetAttribute(int* value, int attribute, int device) {
    enum { FUTURE_DEVICE = 3 };
    return get_listed_attribute(value, attribute, device == 0 ? FUTURE_DEVICE : device);
}
