#include <cmath>
#include <numeric>

#include "catch.h"
#include "config/load.h"
#include "core/arithmetic.h"
#include "models.h"
#include "planner/choice.h"
#include "planner/nearest_fit.h"
#include "planner/search.h"

namespace sennit::planner {
namespace {

constexpr std::int64_t kGB = 1'000'000'000;

bool is_near(double value, double wanted, double tolerance = 1e-9) {
  return std::abs(value - wanted) <= tolerance * wanted;
}

Cluster gpus(std::int64_t link = 100 * kGB) {
  return {.source = "test",
          .device = {Processor::cuda, 80 * kGiB, {{.peak_tflops = 100, .bandwidth = 1000 * kGB}}},
          .node = {.memory = 1000 * kGiB, .cores = 64, .ranks = 4, .bandwidth = 200 * kGB},
          .links = {{25 * kGB}, Link{link}, Link{link}},
          .nvme = Drives{1000 * kGiB, 10 * kGB, 5 * kGB}};
}

const Model& model() {
  static const Model kModel = test::make_model({.layers = 8,
                                                .hidden = 1024,
                                                .heads = 8,
                                                .kv_heads = 4,
                                                .head_dim = 128,
                                                .ffn = 4096,
                                                .vocab = 64,
                                                .positions = 1024});
  return kModel;
}

Job job(int ranks, const Overrides& overrides = {}, const Model& of = model()) {
  Overrides all = {"data.seq_len=1024", "train.global_batch=16", "train.steps=1",
                   "train.micro_batch=1"};
  all.insert(all.end(), overrides.begin(), overrides.end());
  return {of, load_config(std::nullopt, all), ranks};
}

Layout layout_of(const Job& job, const Cluster& cluster) {
  return resolve_layout(job.model, job.config, job.ranks, target_on(cluster, job.config.run));
}

TEST_CASE("tasks that overload a resource share it") {
  const Loop loop{{{{2, 1, 1}, 0}, {{1, 1, 1}, 1}, {{1, 2, 1}, 2}}, std::vector(3, Loop::kAlone)};
  const std::vector<Timing> timings = run_loops({&loop, 1}, 1)[0];
  CHECK(timings[0].end == 3);
  CHECK(timings[1].end == 2);
  CHECK(timings[2].end == 1);
}

TEST_CASE("a transfer starts when both ends are ready, and waits reach into the last iteration") {
  const std::vector<Loop> loops = {{{{{3}, 0, {1}}, {{2}, 1, {0}}}, {Loop::kAlone, 0}},
                                   {{{{0}, 1}, {{1}, 0, {0}}}, {Loop::kAlone, 0}}};
  const auto timings = run_loops(loops, 2);
  CHECK(timings[1][0].earlier_end == 5);
  CHECK(timings[1][0].begin == 8);
  CHECK(timings[1][1].end == 11);
}

TEST_CASE("NCCL launches a transfer only after the one that was issued before it") {
  const auto begins = [](Launches second) {
    const Loop loop{{{{2}, 0, {}, Launches::at_start},
                     {{3}, 0, {}, second},
                     {{1}, 1, {}, Launches::at_start},
                     {{1}, 2}},
                    std::vector(3, Loop::kAlone)};
    const std::vector<Timing> timings = run_loops({&loop, 1}, 1)[0];
    CHECK(timings[3].begin == 0);
    return timings[2].begin;
  };
  CHECK(begins(Launches::nothing) == 0);
  CHECK(begins(Launches::at_start) == 2);
  CHECK(begins(Launches::until_end) == 5);
}

TEST_CASE("a deadlock is not taken for a time") {
  const std::vector<Loop> loops = {{{{{1}, 0}, {{1}, 1, {0}}}, {0, 1}},
                                   {{{{1}, 1}, {{1}, 0, {0}}}, {0, 1}}};
  CHECK_THROWS_AS(run_loops(loops, 1), Error);
}

TEST_CASE("kernels and collectives cost what the cluster says") {
  Cluster cluster = gpus();
  cluster.device.speeds[0].kernels = {{"linear*", 50, 0, {100, 0, 0}, 100},
                                      {.match = "norm", .bandwidth = 2000 * kGB, .up_to = kGB}};
  cluster.links.network = Link{40 * kGB};
  const Job eight = job(8);
  const Prices prices(cluster, eight.config.run, layout_of(eight, cluster));
  CHECK(is_near(prices.kernel({"norm", 0, 1e12}).seconds, 1));
  CHECK(is_near(prices.kernel({"norm", 0, 1e9}).seconds, 5e-4));
  CHECK(is_near(prices.kernel({"attention", 1e14}).seconds, 1));
  // Half the rate, a side padded from 50 to 100, and that side at its half length.
  CHECK(is_near(prices.kernel({"linear", 1e14, 0, {50, 100, 100}}).seconds, 8));

  const auto seconds = [&](Transfer transfer, const std::vector<int>& ranks) {
    return prices.transfer(transfer, 100e9, prices.topology(ranks)).seconds;
  };
  CHECK(is_near(seconds(Transfer::all_gather, {0, 1, 2, 3}), 0.75));
  CHECK(is_near(seconds(Transfer::all_reduce, {0, 1, 2, 3}), 1.5));
  CHECK(is_near(seconds(Transfer::send, {0, 4}), 10));  // by one of the node's four adapters
  CHECK(is_near(seconds(Transfer::all_gather, {0, 1, 2, 3, 4, 5, 6, 7}), 2.5 * 7 / 8));
}

TEST_CASE("a larger job has a slower slowest device") {
  Cluster cluster = gpus();
  cluster.device.spread = 0.05;
  for (const auto& [ranks, seconds] : {std::pair(1, 1.0), {16, 1.1177}}) {
    const Job sized = job(ranks);
    const Prices prices(cluster, sized.config.run, layout_of(sized, cluster));
    CHECK(is_near(prices.kernel({"norm", 0, 1e12}).seconds, seconds, 1e-4));
  }
}

TEST_CASE("on a CPU, threads follow Amdahl's law and ranks share the cores") {
  Cluster cluster = gpus(1'000'000'000 * kGB);
  cluster.device = {Processor::cpu,
                    0,
                    {{.threads = 1, .peak_tflops = 1, .bandwidth = 10 * kGB},
                     {.threads = 4, .peak_tflops = 2, .bandwidth = 20 * kGB}}};
  cluster.node = {.memory = 1000 * kGiB, .cores = 4, .bandwidth = kGB};
  cluster.links.host = *cluster.links.node;  // so that nothing but kernels takes time
  const auto step = [&](int ranks, int threads) {
    const Overrides overrides = {fmt::format("run.threads={}", threads)};
    return predict(job(ranks, overrides), cluster).step_seconds;
  };
  CHECK(is_near(step(1, 4), step(1, 1) / 2));
  CHECK(is_near(step(1, 2), step(1, 1) * 2 / 3));
  CHECK(is_near(step(4, 1), step(1, 1) / 4, 0.02));
  CHECK(is_near(step(8, 1), step(4, 1), 0.02));
}

TEST_CASE("over free links, the bubbles are those of the literature") {
  const auto [schedule, stages, idle] = GENERATE(
      table<std::string, int, double>({{"gpipe", 1, 3}, {"1f1b", 1, 3}, {"interleaved", 2, 1.5}}));
  const Prediction prediction =
      predict(job(4, {"parallel.pipeline=4", "parallel.schedule=" + schedule,
                      fmt::format("parallel.virtual_stages={}", stages)}),
              gpus(1'000'000 * kGB));
  CHECK(is_near(prediction.bubble_seconds / prediction.step_seconds, idle / (16 + idle), 0.06));
  CHECK(prediction.exposed_seconds < 1e-3 * prediction.step_seconds);
}

/// The step's time from the linked programs, kernel by kernel.
double simulate_linked(const Compiler& compiler, Prices& prices) {
  std::vector<Loop> loops;
  std::map<Channel, int> channels;
  int result = 0;
  for (int at = compiler.layout.mesh.size(MeshAxis::pipeline) - 1; at >= 0; --at) {
    std::vector<const RoutineStep*> steps;
    for (const Instruction& instruction : compiler.outline(at).instructions) {
      if (const auto* call = std::get_if<Call>(&instruction.action)) {
        for (const RoutineStep& step : call->routine->steps) steps.push_back(&step);
      } else if (!std::holds_alternative<Hold>(instruction.action)) {
        steps.push_back(nullptr);
      }
    }
    const Program program = compiler.link(at);
    result = program.result;
    Loop& loop = loops.emplace_back();
    for (const Channel& channel : program.streams) {
      const int id = channels.try_emplace(channel, channels.size()).first->second;
      loop.channels.push_back(channel.ranks.empty() ? Loop::kAlone : id);
    }
    for (const Instruction& instruction : program.instructions) {
      const RoutineStep* step = steps[loop.tasks.size()];
      const Topology topology = prices.topology(program.streams[instruction.stream].ranks);
      Cost cost;
      if (step != nullptr && instruction.stream == kComputeStream) {
        cost = prices.kernel(work_of(*step, compiler.layout.target), at);
      } else if (!program.is_in_snapshot(instruction)) {
        cost = prices.instruction(program, instruction, topology, at);
      }
      loop.tasks.push_back(
          {cost, instruction.stream, instruction.waits, prices.launches(instruction)});
    }
  }
  const Timing timing = run_loops(loops, 4).back()[result];
  return timing.end - timing.earlier_end;
}

TEST_CASE("a plan has the linked program's memory, and its time") {
  const Overrides overrides = GENERATE(
      Overrides{"parallel.zero=3", "train.recompute=full"},
      Overrides{"parallel.zero=2", "parallel.shard_group=4"}, Overrides{"parallel.tensor=4"},
      Overrides{"parallel.tensor=2", "parallel.pipeline=2", "parallel.schedule=zero-bubble-v"},
      Overrides{"parallel.pipeline=2", "parallel.schedule=breadth-first", "parallel.zero=3",
                "parallel.virtual_stages=4"});
  CAPTURE(overrides);
  const Cluster cluster = gpus();
  const Job eight = job(8, overrides);
  const Prediction prediction = predict(eight, cluster);
  const Compiler compiler(model(), prediction.layout, {}, Purpose::train, 0);
  Prices prices(cluster, eight.config.run, compiler.layout);
  const double linked = simulate_linked(compiler, prices);
  CAPTURE(linked, prediction.step_seconds);
  CHECK(is_near(prediction.step_seconds, linked, 0.03));

  std::int64_t fullest = 0, listed = 0;
  for (int at = 0; at < compiler.layout.mesh.size(MeshAxis::pipeline); ++at) {
    fullest = std::max(fullest, compiler.link(at).arena_bytes[0]);
  }
  for (const auto& [role, bytes] : prediction.arenas[0].by_role) listed += bytes;
  CHECK(prediction.arenas[0].bytes == fullest);
  CHECK(listed == fullest);
}

TEST_CASE("a slow link shows as exposed communication") {
  const Job zero3 = job(8, {"parallel.zero=3"});
  const Prediction fast = predict(zero3, gpus(1'000'000 * kGB)), slow = predict(zero3, gpus(kGB));
  CHECK(slow.step_seconds > 10 * fast.step_seconds);
  CHECK(is_near(slow.step_seconds - slow.exposed_seconds, fast.step_seconds, 1e-3));
  CHECK(slow.bubble_seconds == 0);
}

TEST_CASE("sums in fp32 are priced at twice the bytes, and their scratch takes room") {
  const auto plan = [](const std::string& dtype) {
    return predict(
        job(4, {"parallel.tensor=4", "parallel.sequence=false", "parallel.reduce_dtype=" + dtype}),
        gpus(kGB));
  };
  const Prediction narrow = plan("auto"), wide = plan("fp32");
  CHECK(is_near(wide.exposed_seconds, 2 * narrow.exposed_seconds, 0.03));
  CHECK(narrow.available[0] - wide.available[0] == 4 * kMiB);
}

TEST_CASE("a layout fits only with NCCL's buffers") {
  Cluster cluster = gpus();
  const Prediction roomy = predict(job(8), cluster);
  const std::int64_t libraries = cluster.device.memory - roomy.available[0];
  CHECK(libraries > kGiB);
  cluster.device.memory = roomy.arenas[0].bytes + libraries;
  CHECK(predict(job(8), cluster).fits);
  --cluster.device.memory;
  CHECK(!predict(job(8), cluster).fits);
}

TEST_CASE("the micro-batch of a deterministic run does not depend on the free memory") {
  const auto micro_batch = [](std::int64_t memory, const std::string& deterministic) {
    Cluster cluster = gpus();
    cluster.device.memory = memory;
    const Job one = job(1, {"train.micro_batch=auto", "run.deterministic=" + deterministic});
    return predict(one, cluster).layout.micro_batch;
  };
  CHECK(micro_batch(80 * kGiB, "false") == 16);
  CHECK(micro_batch(5 * kGiB, "false") < 8);
  CHECK(micro_batch(80 * kGiB, "true") == 8);
  CHECK(micro_batch(5 * kGiB, "true") == 8);
}

TEST_CASE("a variant of a kernel has its own speed, or else that of its plain name") {
  Cluster cluster = gpus();
  const auto seconds = [&](std::string_view variant) {
    const Job one = job(1);
    return Prices(cluster, one.config.run, layout_of(one, cluster))
        .kernel({.kernel = "attention", .flops = 1e12, .variant = variant})
        .seconds;
  };
  cluster.device.speeds[0].kernels = {{"attention", 50}, {"attention_fp32", 5}};
  CHECK(is_near(seconds(""), 0.02));
  CHECK(is_near(seconds("_fp32"), 0.2));
  CHECK(is_near(seconds("_tensor_core"), 0.02));
}

TEST_CASE("the search's pick has headroom, and no layout of a grid is clearly faster") {
  Cluster cluster = gpus(20 * kGB);
  cluster.device.memory =
      GENERATE(std::int64_t{80} * kGiB, 3 * kGiB);  // most of it for the libraries
  const Cluster slow = with_slow_links(cluster);
  const std::vector<Found> found = search(job(4, {"parallel.tensor=3"}), cluster, 5);
  REQUIRE(found.size() == 5);
  CHECK(std::ranges::is_sorted(std::span(found).subspan(1), {},
                               [](const Found& f) { return f.prediction.step_seconds; }));
  const auto has_headroom = [&](const Prediction& it) {
    return it.available[0] - it.arenas[0].bytes >= cluster.device.memory / 20;
  };
  for (const auto& [overrides, prediction, slow_seconds] : found) {
    CHECK(has_headroom(prediction));
    CHECK(predict(job(4, overrides), cluster).step_seconds == prediction.step_seconds);
    CHECK(predict(job(4, overrides), slow).step_seconds == slow_seconds);
  }
  for (const char* mesh : {"parallel.zero=1", "parallel.zero=3", "parallel.tensor=2",
                           "parallel.pipeline=2", "parallel.pipeline=4"}) {
    for (const char* schedule : {"parallel.schedule=1f1b", "parallel.schedule=zero-bubble-v"}) {
      for (const char* recompute : {"train.recompute=none", "train.recompute=full"}) {
        const Job other = job(4, {mesh, schedule, recompute});
        const Prediction planned = predict(other, cluster);
        if (!has_headroom(planned)) continue;
        CAPTURE(mesh, schedule, recompute, found[0].overrides);
        const double slowed = predict(other, slow).step_seconds;
        CHECK(found[0].prediction.step_seconds + found[0].slow_seconds <=
              kTie * (planned.step_seconds + slowed));
      }
    }
  }
}

TEST_CASE("the choice is the simplest of the layouts that tie, over fast and slow links") {
  const Settings plain{.schedule = "1f1b"}, split{.tensor = 2, .schedule = "1f1b"};
  const auto tensor_of = [](const std::vector<TimedLayout>& layouts) {
    return choose(job(4), layouts).settings.tensor;
  };
  CHECK(tensor_of({{split, 1, 1.2}, {plain, 1.02, 1.25}}) == 1);
  CHECK(tensor_of({{split, 1, 1.2}, {plain, 1.1, 1.3}}) == 2);
  CHECK(tensor_of({{split, 1, 1.2}, {plain, 0.9, 1.6}}) == 2);

  const Settings few{.virtual_stages = 2, .schedule = "breadth-first"};
  const Settings many{.virtual_stages = 80, .schedule = "breadth-first"};
  const std::vector<TimedLayout> twins = {{many, 1, 1}, {few, 1.0001, 1.0001}};
  CHECK(choose(job(4), twins).settings.virtual_stages == 2);
}

TEST_CASE("where only a tight layout fits, the search takes it and warns") {
  const Overrides given = {"parallel=null", "offload=null", "train.micro_batch=1",
                           "train.recompute=full"};
  const Job one = job(1, given);
  Cluster cluster = gpus();
  const Prediction roomy = predict(one, cluster);
  cluster.device.memory -= roomy.available[0] - roomy.arenas[0].bytes;
  const std::vector<Found> found = search(one, cluster, 5, fixed_keys(one.config, given));
  REQUIRE(found.size() == 1);
  CHECK_THAT(found[0].prediction.advice.at(0), mentions("less than 5% of the memory free"));
}

TEST_CASE("the nearest layout that fits changes as little as it can") {
  const Cluster cluster = gpus();
  const Job four = job(4, {"train.micro_batch=4"});
  const auto nearest = [&](std::int64_t bytes) {
    // With no libraries beside the arena, and on the host no more than a snapshot's buffers.
    return nearest_fit(four, {.dtype = DType::bf16}, 4,
                       MemoryBudget{{bytes, 48 * kMiB, kGiB * kGiB}});
  };
  const std::int64_t needed = predict(four, cluster).arenas[0].bytes;
  for (const auto& [bytes, changes] :
       {std::pair(needed - 1, 1), {needed / 3, 2}, {needed / 4, 3}}) {
    Overrides overrides = nearest(bytes).value_or(Overrides{});
    CAPTURE(overrides);
    CHECK(overrides.size() == changes);
    overrides.insert(overrides.begin(), "train.micro_batch=4");
    CHECK(predict(job(4, overrides), cluster).arenas[0].bytes <= bytes);
  }
  CHECK(!nearest(kMiB));
}

TEST_CASE("advice names what wastes the hardware") {
  CHECK(predict(job(4), gpus()).advice.empty());
  const Model odd = test::make_model({.layers = 3,
                                      .hidden = 640,
                                      .heads = 8,
                                      .kv_heads = 2,
                                      .head_dim = 80,
                                      .ffn = 2560,
                                      .vocab = 1001,
                                      .positions = 1024});
  const auto advice =
      predict(job(16, {"parallel.tensor=8", "parallel.pipeline=2"}, odd), gpus()).advice;
  const std::string all = std::accumulate(advice.begin(), advice.end(), std::string());
  for (const char* part : {"head.weight has a dimension of 1001", "such as 1024", "head size is 80",
                           "2 KV heads", "more work than the average", "across nodes of 4"}) {
    CHECK_THAT(all, mentions(part));
  }
}

TEST_CASE("advice on the bubble offers only what is not done yet") {
  const auto advice = [](Overrides overrides) {
    overrides.insert(overrides.end(), {"parallel.pipeline=4", "train.global_batch=4"});
    return predict(job(4, overrides), gpus()).advice.at(0);
  };
  CHECK_THAT(advice({"train.micro_batch=2"}),
             mentions("try a smaller train.micro_batch, or parallel.schedule=zero-bubble, or"));
  CHECK_THAT(advice({"parallel.schedule=zero-bubble"}),
             mentions("try a smaller parallel.pipeline"));
  CHECK_THAT(advice({"parallel.schedule=interleaved", "parallel.virtual_stages=2"}),
             mentions("try parallel.schedule=zero-bubble, or"));
}

TEST_CASE("a cluster file's faults are named with their lines") {
  const std::string message = message_of([] {
    parse_cluster(
        "device: {kind: cpu, speeds: [{precision: fp32, peak_tflops: 0, bandwidth: 1GB}]}\n"
        "node: {memory: 1GiB, cores: 2}\n"
        "links: {host: {bandwith: 1GB}}\n",
        "lab.yaml");
  });
  CHECK_THAT(message, mentions("lab.yaml:1: cluster.device.speeds[0].peak_tflops is '0'"));
  CHECK_THAT(message, mentions("lab.yaml:2: cluster.node.bandwidth is required"));
  CHECK_THAT(message, mentions("the nearest is cluster.links.host.bandwidth"));

  Cluster one_node = gpus();
  one_node.links.network.reset();
  CHECK_THAT(message_of([&] { predict(job(8), one_node); }), mentions("has no links.network"));
}

}  // namespace
}  // namespace sennit::planner
