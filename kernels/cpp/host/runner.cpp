// Runs a table of layer kernels over tiles of samples. bitkiln.csim.simulator builds tables with the same layout.
#include <stddef.h>
#include <stdint.h>

namespace {

using Kernel = int (*)(const void* const* inputs, void* output, const uint8_t* data, uint8_t* scratch,
                       int sample_count);

struct Call {
  Kernel kernel;
  const uint8_t* data;
  const void* const* inputs;
  uint8_t* output;  // null if the kernel writes directly to the caller's array with index `port`
  uint8_t* scratch;
  int64_t port;
};

struct Port {
  uint8_t* arena_address;  // null for an output that a kernel writes directly to the caller's array
  int64_t bytes;           // per sample
  int64_t is_float;
};

struct Program {
  const Call* calls;
  const Port* ports;
  int64_t call_count, input_count, port_count, tile_samples;
  int64_t items_offset, data_offset;  // byte offsets of a tuple's items and of a numpy array's data pointer
};

constexpr int kNotFinite = -1;
typedef uint32_t WordVector __attribute__((vector_size(64), aligned(1), may_alias));
typedef uint32_t Word __attribute__((aligned(1), may_alias));

// Copies `bytes` bytes, and returns whether all of them are finite as float32. Inputs must be copied because kernels
// read past their ends, and the copy is also the cheapest time to detect NaN and infinity.
bool copy_and_check_finite(uint8_t* __restrict destination, const uint8_t* __restrict source, size_t bytes) {
  constexpr uint32_t kExponentMask = 0x7F800000, kCarry = 0x00800000;  // an all-ones exponent carries into the sign
  WordVector vector_flags{};
  uint32_t scalar_flags = 0;
  size_t i = 0;
  for (; i + sizeof(WordVector) <= bytes; i += sizeof(WordVector)) {
    const WordVector words = *reinterpret_cast<const WordVector*>(source + i);
    *reinterpret_cast<WordVector*>(destination + i) = words;
    vector_flags |= (words & kExponentMask) + kCarry;
  }
  for (; i + 4 <= bytes; i += 4) {
    const uint32_t word = *reinterpret_cast<Word*>(destination + i) = *reinterpret_cast<const Word*>(source + i);
    scalar_flags |= (word & kExponentMask) + kCarry;
  }
  for (; i < bytes; ++i) destination[i] = source[i];
  return !((scalar_flags | __builtin_reduce_or(vector_flags)) >> 31);
}

}  // namespace

// Runs samples [begin, end). Returns 0, kNotFinite, or 1 + the index of the first layer that saturated.
//
// `arrays` is a Python tuple of numpy arrays, inputs first. Reading their addresses here instead of in Python keeps the
// overhead of a single-sample call low.
extern "C" int bitkiln_run(const Program* program, const uint8_t* arrays, int begin, int end) {
  const auto* objects = reinterpret_cast<const uint8_t* const*>(arrays + program->items_offset);
  int status = 0;
  for (int64_t start = begin; start < end; start += program->tile_samples) {
    const int sample_count = end - start < program->tile_samples ? end - start : program->tile_samples;
    const auto get_caller_rows = [&](int64_t port) {
      return *reinterpret_cast<uint8_t* const*>(objects[port] + program->data_offset) +
             start * program->ports[port].bytes;
    };
    for (int64_t index = 0; index < program->input_count; ++index) {
      const Port& port = program->ports[index];
      if (!copy_and_check_finite(port.arena_address, get_caller_rows(index), sample_count * port.bytes) &&
          port.is_float)
        return kNotFinite;
    }
    for (int64_t index = 0; index < program->call_count; ++index) {
      const Call& call = program->calls[index];
      uint8_t* output = call.output ? call.output : get_caller_rows(call.port);
      if (call.kernel(call.inputs, output, call.data, call.scratch, sample_count) && !status) status = index + 1;
    }
    for (int64_t index = program->input_count; index < program->port_count; ++index) {
      const Port& port = program->ports[index];
      if (port.arena_address) {
        copy_and_check_finite(get_caller_rows(index), port.arena_address, sample_count * port.bytes);
      }
    }
  }
  return status;
}
