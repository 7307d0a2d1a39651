// The table through which Paddle drives the simulated accelerator. See docs/accelerators.md.
#include "kernels.h"
#include "paddle/phi/backends/device_base.h"
#include "paddle/phi/backends/device_ext.h"

namespace simulated {
namespace {

constexpr size_t kDevices = 8, kCapacity = size_t{16} << 30, kNameBytes = 1024;
std::atomic<size_t> reserved = 0;

Stream* queue(C_Stream stream) {
  return stream ? reinterpret_cast<Stream*>(stream) : stream_of(current_context(current_device));
}

Event& moment(C_Event event) { return *reinterpret_cast<Event*>(event); }

void describe_devices(C_DeviceInterface& table) {
  table.get_device_count = [](size_t* count) { return *count = kDevices, C_SUCCESS; };
  table.get_device_list = [](size_t* ids) {
    for (size_t id = 0; id < kDevices; ++id) ids[id] = id;
    return C_SUCCESS;
  };
  table.set_device = [](C_Device device) { return current_device = device->id, C_SUCCESS; };
  table.get_device = [](C_Device device) { return device->id = current_device, C_SUCCESS; };
  // Asked when a worker opens the device. Paddle is not ready for more kernels while it loads the plug-in.
  table.get_device_properties = [](C_Device device, void* answer) {
    static std::once_flag once;
    std::call_once(once, register_kernels);
    current_device = device->id;
    scheduler().compute_on(queue(nullptr));
    auto& properties = *static_cast<phi::DeviceProp*>(answer);
    properties = phi::DeviceProp(kDeviceType, 8, 0, kCapacity, 1, false, false);
    return C_SUCCESS;
  };
}

void describe_streams(C_DeviceInterface& table) {
  table.create_stream = [](C_Device, C_Stream* stream) {
    return *stream = reinterpret_cast<C_Stream>(scheduler().create()), C_SUCCESS;
  };
  table.destroy_stream = [](C_Device, C_Stream) { return C_SUCCESS; };
  table.create_event = [](C_Device, C_Event* event) {
    return *event = reinterpret_cast<C_Event>(new Event), C_SUCCESS;
  };
  table.destroy_event = [](C_Device, C_Event event) { return delete &moment(event), C_SUCCESS; };
  table.record_event = [](C_Device, C_Stream stream, C_Event event) {
    return moment(event) = queue(stream)->end(), C_SUCCESS;
  };
  table.query_event = [](C_Device, C_Event event) {
    const Event& at = moment(event);
    return !at.stream || at.stream->finished >= at.tasks ? C_SUCCESS : C_FAILED;
  };
  table.stream_wait_event = [](C_Device, C_Stream stream, C_Event event) {
    return scheduler().issue(queue(stream), {[] { return true; }, {}, moment(event)}), C_SUCCESS;
  };
  table.synchronize_device = [](C_Device) { return scheduler().finish_all(), C_SUCCESS; };
  // On a custom device, Paddle waits for the stream after every program, and for an event before it destroys it. On a
  // GPU it does neither, so to obey would hide missing waits. The host cannot tell: a copy to it is done on return.
  table.synchronize_event = [](C_Device, C_Event) { return C_SUCCESS; };
  table.synchronize_stream = [](C_Device, C_Stream) { return C_SUCCESS; };
}

// Copies behave like CUDA's with pageable memory: the host's side is done on return.
C_Status upload(C_Device, C_Stream stream, void* to, const void* from, size_t bytes) {
  scheduler().launch(queue(stream), [to = behind(to), values = std::string(static_cast<const char*>(from), bytes)] {
    std::memcpy(to, values.data(), values.size());
  });
  return C_SUCCESS;
}

C_Status download(C_Device, C_Stream stream, void* to, const void* from, size_t bytes) {
  scheduler().finish(queue(stream)->end());
  std::memcpy(to, behind(from), bytes);
  return C_SUCCESS;
}

C_Status copy(C_Device, C_Stream stream, void* to, const void* from, size_t bytes) {
  scheduler().launch(queue(stream), [to = behind(to), from = behind(from), bytes] { std::memmove(to, from, bytes); });
  return C_SUCCESS;
}

template <auto on_stream>
C_Status on_current_stream(C_Device device, void* to, const void* from, size_t bytes) {
  return on_stream(device, nullptr, to, from, bytes);
}

void describe_memory(C_DeviceInterface& table) {
  table.device_memory_allocate = [](C_Device, void** address, size_t bytes) {
    reserved += bytes;
    return *address = allocate(bytes), C_SUCCESS;
  };
  table.device_memory_deallocate = [](C_Device, void* address, size_t bytes) {
    scheduler().finish_all();
    reserved -= bytes;
    return std::free(behind(address)), C_SUCCESS;
  };
  table.device_memory_stats = [](C_Device, size_t* total, size_t* free) {
    return *total = kCapacity, *free = kCapacity - reserved, C_SUCCESS;
  };
  table.device_min_chunk_size = [](C_Device, size_t* bytes) { return *bytes = 256, C_SUCCESS; };
  table.async_memory_copy_h2d = upload;
  table.async_memory_copy_d2h = download;
  table.async_memory_copy_d2d = copy;
  table.memory_copy_h2d = on_current_stream<upload>;
  table.memory_copy_d2h = on_current_stream<download>;
  table.memory_copy_d2d = on_current_stream<copy>;
}

void describe_rings(C_DeviceInterface& table) {
  table.xccl_get_unique_id_size = [](size_t* bytes) { return *bytes = kNameBytes, C_SUCCESS; };
  table.xccl_get_unique_id = [](C_CCLRootId* id) {
    return std::snprintf(static_cast<char*>(id->data), id->sz, "%s", Ring::create_file().c_str()), C_SUCCESS;
  };
  table.xccl_comm_init_rank = [](size_t size, C_CCLRootId* id, size_t rank, C_CCLComm* ring) {
    // The CPU build ignores `set_device_id`, and would leave the ring without a device context.
    phi::distributed::CommContextManager::device_id = current_device;
    return *ring = reinterpret_cast<C_CCLComm>(new Ring(static_cast<const char*>(id->data), rank, size)), C_SUCCESS;
  };
  table.xccl_destroy_comm = [](C_CCLComm) { return C_SUCCESS; };
}

}  // namespace
}  // namespace simulated

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>(simulated::kDeviceType);
  params->sub_device_type = const_cast<char*>("1");
  simulated::describe_devices(*params->interface);
  simulated::describe_streams(*params->interface);
  simulated::describe_memory(*params->interface);
  simulated::describe_rings(*params->interface);
}
