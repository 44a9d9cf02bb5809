// run_scan MODEL SCAN.bin RESULT: runs a model that has a voxelizer on raw float32 points, and writes the features of
// its outputs one after another. It also prints detected boxes. It runs on the CPU, or if built with WITH_CUDA on a
// stream of GPU 0.
#include <sparsevox.h>

#include <fstream>
#include <iomanip>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <vector>

// Memory that both the host and the engine's device can use.
using Memory = std::shared_ptr<char>;

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
constexpr int DEVICE = 0;

void check_result(cudaError_t error) {
    if (error) throw std::runtime_error(cudaGetErrorString(error));
}

Memory allocate(size_t bytes) {
    void* memory;
    check_result(cudaMallocManaged(&memory, bytes + 1));
    return {static_cast<char*>(memory), cudaFree};
}

void* make_stream() {
    cudaStream_t stream;
    check_result(cudaStreamCreate(&stream));
    return stream;
}

void synchronize_stream(void* stream) { check_result(cudaStreamSynchronize(static_cast<cudaStream_t>(stream))); }
#else
constexpr int DEVICE = SPARSEVOX_CPU;
Memory allocate(size_t bytes) { return {new char[bytes], std::default_delete<char[]>()}; }
void* make_stream() { return nullptr; }
void synchronize_stream(void*) {}
#endif

void check_result(SparsevoxResult result) {
    if (result != SPARSEVOX_OK) throw std::runtime_error(sparsevox_last_error());
}

// A row is x, y, z, dx, dy, dz, the yaw, an optional velocity, the score and the label, which is -1 in padding rows.
void print_boxes(const SparsevoxPort& port, const float* rows) {
    const size_t columns = port.channels;
    size_t count = 0;
    while (count < port.shape[0] && rows[count * columns + columns - 1] >= 0) count++;
    std::cout << port.name << ": " << count << " boxes\n" << std::fixed;
    for (const float* row = rows; row < rows + count * columns; row += columns) {
        std::cout << "  label " << int(row[columns - 1]) << ", score " << std::setprecision(3) << row[columns - 2]
                  << ':';
        for (size_t i = 0; i < columns - 2; i++) std::cout << ' ' << std::setw(7) << std::setprecision(2) << row[i];
        std::cout << '\n';
    }
}

int main(int argc, char** argv) try {
    if (argc != 4) throw std::runtime_error("usage: run_scan MODEL SCAN.bin RESULT");
    SparsevoxEngine* engine;
    check_result(sparsevox_load(argv[1], DEVICE, &engine));
    std::unique_ptr<SparsevoxEngine, void (*)(SparsevoxEngine*)> owner(engine, sparsevox_free);
    SparsevoxPort input;
    check_result(sparsevox_input(engine, &input));
    std::vector<SparsevoxPort> outputs(sparsevox_output_count(engine));
    for (size_t i = 0; i < outputs.size(); i++) check_result(sparsevox_output(engine, i, &outputs[i]));

    std::ifstream scan(argv[2], std::ios::binary | std::ios::ate);
    const size_t bytes = scan.tellg(), point_bytes = input.channels * sizeof(float);
    if (!scan || bytes % point_bytes) throw std::runtime_error("the scan is not a file of the model's points");
    Memory points = allocate(bytes);
    scan.seekg(0).read(points.get(), bytes);
    const SparsevoxFrame frame = {SPARSEVOX_POINTS, SPARSEVOX_FLOAT32, points.get(), nullptr, bytes / point_bytes, 1};

    // The buffers start empty, and grow to the required capacity. A frame loop would reuse them.
    void* stream = make_stream();
    std::vector<SparsevoxBuffer> buffers(outputs.size());
    std::vector<Memory> memory(outputs.size());
    SparsevoxResult result;
    while ((result = sparsevox_run(engine, stream, &frame, buffers.data(), buffers.size())) ==
           SPARSEVOX_BUFFER_TOO_SMALL) {
        synchronize_stream(stream);
        for (size_t i = 0; i < buffers.size(); i++) {
            memory[i] = allocate(buffers[i].rows * outputs[i].bytes);
            buffers[i] = {memory[i].get(), nullptr, buffers[i].rows, 0};
        }
    }
    check_result(result);
    synchronize_stream(stream);

    std::ofstream file(argv[3], std::ios::binary);
    for (size_t i = 0; i < buffers.size(); i++) {
        const SparsevoxKind kind = outputs[i].kind;
        const bool has_rows = kind == SPARSEVOX_SPARSE || kind == SPARSEVOX_FEATURES;
        if (kind == SPARSEVOX_BOXES) {
            print_boxes(outputs[i], reinterpret_cast<const float*>(memory[i].get()));
        } else {
            std::cout << outputs[i].name << ": " << buffers[i].rows << (has_rows ? " rows\n" : " grids\n");
        }
        file.write(memory[i].get(), buffers[i].rows * outputs[i].bytes);
    }
    if (!file.flush()) throw std::runtime_error("the result could not be written");
} catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
}
