// What only the host harness can show: other GPUs, other orders of the streams, and failures.
#include <cstdlib>
#include <future>

#include "catch.h"
#include "rig.h"

namespace sennit::test {
namespace {

/// Sets one of the harness's variables while it lives.
class Setting {
 public:
  Setting(const char* name, const std::string& value) : name_(name) {
    setenv(name, value.c_str(), 1);
  }
  ~Setting() { unsetenv(name_); }

 private:
  const char* name_;
};

TEST_CASE("cuDNN's real graphs are valid, and right, for each architecture") {
  for (const char* architecture : {"80", "89", "90", "100", "120"}) {
    INFO("sm_" << architecture);
    const Setting sm("HARNESS_SM", architecture);
    Rig fused, own({.deterministic = true});
    CHECK(AttentionCase({2, 24, 6, 2, 128}).error(fused, own) < kCudnnError);
    CHECK_THAT(fused.device->description(), mentions("attention by cuDNN"));
    CHECK_THAT(fused.device->description(), !mentions("slower kernel"));
  }
}

TEST_CASE("the description says why cuDNN does not take attention") {
  const auto description = [](const Heads& heads) {
    Rig rig;
    AttentionCase(heads).run(rig);
    return rig.device->description();
  };
  CHECK_THAT(description({1, 8, 1, 1, 8, DType::f32}), mentions("none in fp32"));
  CHECK_THAT(description({1, 8, 1, 1, 8, DType::bf16, 0.1}), mentions("dropout"));
  CHECK_THAT(description({1, 8, 1, 1, 8, DType::bf16, 0, 7}), mentions("the window slides"));
  CHECK_THAT(description({1, 8, 1, 1, 8, DType::bf16, 0, 8}), mentions("attention by cuDNN"));
  CHECK_THAT(description({1, 8, 1, 1, 8, DType::bf16, 0, 0, true}), mentions("documents"));
  CHECK_THAT(description({1, 8, 1, 1, 12}), mentions("multiple of 8"));
  CHECK_THAT(description({2, 1, 1, 1, 8}), mentions("more than one token"));
  CHECK_THAT(description({1, 64, 1, 1, 8}), mentions("odd multiple of 64"));
  const Setting fault("HARNESS_FAULT", "cudnn:no-engine");
  CHECK_THAT(description({1, 8, 1, 1, 8}), mentions("cuDNN refuses"));
}

TEST_CASE("our backward pass follows cuDNN's forward pass where cuDNN has no other") {
  const Setting sm("HARNESS_SM", "80");
  Rig mixed, own({.deterministic = true});
  CHECK(AttentionCase({1, 70, 2, 1, 136}).error(mixed, own) < kCudnnError);
  CHECK_THAT(mixed.device->description(), mentions("attention by cuDNN"));
  CHECK_THAT(mixed.device->description(), mentions("cuDNN refuses"));
}

TEST_CASE("a GPU or a driver that cannot be used is refused with the reason") {
  const auto reason = [](const char* name, const char* value) {
    const Setting setting(name, value);
    return message_of([] {
      cuda::find_gpus();
      cuda::make_device({});
    });
  };
  CHECK_THAT(reason("HARNESS_DRIVER", "0"), mentions("no NVIDIA driver"));
  CHECK_THAT(reason("HARNESS_DRIVER", "11080"), mentions("is for CUDA 11.8"));
  CHECK_THAT(reason("HARNESS_GPUS", "0"), mentions("no CUDA-capable device"));
  CHECK_THAT(reason("HARNESS_SM", "75"), mentions("sm_80 (Ampere) or later"));
}

TEST_CASE("the host does not wait for ever") {
  std::promise<void> gate;
  const std::function<void()> hang = [opened = gate.get_future().share()] { opened.wait(); };
  struct Opener final : cuda::Monitor::Watched {
    void poll() override {}
    void abort() override { gate = {}; }
    std::promise<void> gate;
  } opener;
  opener.gate = std::move(gate);
  const auto device = cuda::make_device({.patience = std::chrono::seconds(0)});
  cuda::monitor_of(*device)->watch(opener);
  const auto stream = device->make_stream();
  stream->call(hang);
  CHECK_THAT(message_of<Error>([&] { stream->synchronize(); }), mentions("hung or died"));
}

enum class Missing : std::uint8_t { nothing, wait_for_upload, wait_for_reader };

/// One stream uploads numbers into a buffer in turn, and another sums them.
bool sums_correctly(Missing missing) {
  constexpr int kRounds = 20;
  Rig rig;
  const Memory pinned = rig.device->allocate(Tier::host, 4 * kRounds);
  auto* numbers = reinterpret_cast<float*>(pinned.get());
  const Tensor buffer = rig.zeros({DType::f32, 1, 1}), total = rig.zeros(buffer);
  const auto add = rig.device->bind({"add", {total, buffer}, {total}});
  const auto uploads = rig.device->make_stream();
  const auto uploaded = rig.device->make_event(), read = rig.device->make_event();
  for (int round = 0; round < kRounds; ++round) {
    numbers[round] = static_cast<float>(1 << round);
    if (missing != Missing::wait_for_reader) uploads->wait(*read);
    uploads->copy(buffer.data, &numbers[round], 4);
    uploads->record(*uploaded);
    if (missing != Missing::wait_for_upload) rig.stream->wait(*uploaded);
    add->enqueue(*rig.stream);
    rig.stream->record(*read);
  }
  return rig.download(total)[0] == (1 << kRounds) - 1;
}

TEST_CASE("the orders of the streams expose each kind of missing wait") {
  const auto passes = [](const char* order, Missing missing) {
    const Setting setting("HARNESS_ORDER", order);
    return sums_correctly(missing);
  };
  for (const char* order : {"late", "others", "random"}) CHECK(passes(order, Missing::nothing));
  CHECK_FALSE(passes("late", Missing::wait_for_upload));
  CHECK_FALSE(passes("others", Missing::wait_for_reader));
  for (const Missing missing : {Missing::wait_for_upload, Missing::wait_for_reader}) {
    int caught = 0;
    for (int attempt = 0; attempt < 10; ++attempt) caught += passes("random", missing) ? 0 : 1;
    CHECK(caught > 0);
  }
}

}  // namespace
}  // namespace sennit::test
