// Device memory. Its addresses carry a bit that no mapping has, so the host faults on touching one.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

namespace simulated {

[[noreturn]] inline void fail(const std::string& reason) {
  std::fprintf(stderr, "simulated device: %s\n", reason.c_str());
  std::_Exit(70);
}

inline std::string setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value ? value : otherwise;
}

constexpr uintptr_t kDeviceBit = uintptr_t{1} << 54;

inline bool is_on_device(const void* address) { return reinterpret_cast<uintptr_t>(address) & kDeviceBit; }

// The bytes behind a device address. Only the device's own work may use them.
inline char* behind(const void* address) {
  if (address && !is_on_device(address)) fail("the device was given an address of the host");
  return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(address) & ~kDeviceBit);
}

inline void* allocate(size_t bytes) {
  void* block = std::aligned_alloc(256, bytes / 256 * 256 + 256);
  if (!block) fail("out of memory");
  std::memset(block, 0xFF, bytes);  // NaN in every float type: what was never written shows.
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(block) | kDeviceBit);
}

}  // namespace simulated
