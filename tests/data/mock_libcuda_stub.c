// A mock of the CUDA toolkit's stub libcuda, whose functions all fail.
enum { STUB_LIBRARY = 34 };

int cuInit(void) { return STUB_LIBRARY; }
int cuDriverGetVersion(void) { return STUB_LIBRARY; }
