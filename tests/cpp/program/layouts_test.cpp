// Compiles and verifies random layouts. Each is a function of its seed, which a failure prints.
// The programs are also held to their recorded digests, so that no change to them goes unseen.

#include <algorithm>
#include <numeric>
#include <set>

#include "catch.h"
#include "core/random.h"
#include "digests.h"
#include "fixture.h"
#include "program/verifier/verifier.h"

namespace sennit::test {
namespace {

constexpr int kLayouts = 2000, kGraphs = 600, kFiveAxes = 2000, kMostRanks = 4096,
              kMostWholeRanks = 24;

class Dice {
 public:
  explicit Dice(int seed) : key_(random::fold(0, seed)) {}

  /// Each feature has its own stream, so that a new one leaves the others' draws as they are.
  Dice of(std::string_view feature) const {
    Dice own(0);
    own.key_ = random::fold(key_, feature);
    return own;
  }

  int between(int least, int most) {
    return least + static_cast<int>(random::fold(key_, throws_++) % (most - least + 1));
  }
  bool one_in(int count) { return between(1, count) == 1; }
  template <class T>
  T among(const std::vector<T>& choices) {
    return choices[between(0, static_cast<int>(choices.size()) - 1)];
  }
  template <class T>
  T among(std::initializer_list<T> choices) {
    return among(std::vector(choices));
  }

 private:
  random::Key key_;
  std::uint64_t throws_ = 0;
};

/// Stages on random ranks, and their actions in a random order that their inputs allow.
std::string random_table(Dice& dice, int ranks, int stages, int micro_batches) {
  std::vector<int> owners;
  for (int stage = 0; stage < stages; ++stage) {
    owners.insert(owners.begin() + dice.between(0, stage),
                  stage < ranks ? stage : dice.between(0, ranks - 1));
  }
  const bool splits = dice.one_in(2);
  std::vector<std::string> lines(ranks);
  std::vector<Action> ready(micro_batches);
  for (int i = 0; i < micro_batches; ++i) ready[i] = {Phase::forward, 0, i};
  while (!ready.empty()) {
    const Action action = dice.among(ready);
    std::erase(ready, action);
    const auto [phase, stage, micro_batch] = action;
    std::string& line = lines[owners[stage]];
    line += (line.empty() ? "" : ",") + to_string(action);
    if (phase == Phase::forward) {
      ready.push_back(stage + 1 < stages ? Action{phase, stage + 1, micro_batch}
                                         : Action{Phase::backward, stage, micro_batch});
    } else if (phase == Phase::backward) {
      if (stage > 0) ready.push_back({phase, stage - 1, micro_batch});
      if (splits) ready.push_back({Phase::weight, stage, micro_batch});
    }
  }
  std::string table;
  for (const std::string& line : lines) table += line + "\n";
  return table;
}

void choose_model(Dice dice, Job& job) {
  const int tensor = job.parallel.tensor;
  ModelShape& shape = job.shape;
  shape.family = dice.among({Family::gpt2, Family::llama});
  shape.layers = dice.one_in(8) ? dice.between(6, 12) : dice.between(0, 5);
  shape.heads = tensor * dice.between(1, 2);
  shape.kv_heads = dice.among({1, tensor, shape.heads, tensor % 2 == 0 ? 2 : 1});
  shape.head_dim = dice.among({2, 4});
  shape.hidden = dice.among({6, 16, 20});
  shape.ffn = dice.between(tensor, 40);
  shape.vocab = dice.between(tensor, 70);
  shape.positions = 32;
  shape.tied = dice.one_in(2);
  shape.dropout = dice.one_in(3) ? 0.1 : 0;
  shape.carries_embedding = dice.one_in(6);
  shape.has_spare_weights = dice.one_in(6);

  std::vector<std::string> patterns{"embedding.*", "head.*", "*norm.weight", "*"};
  if (shape.layers > 0) patterns.insert(patterns.end(), {"layers.0.*", "layers.*", "*.k.*"});
  while (dice.one_in(3)) job.frozen.push_back(dice.among(patterns));
}

/// Any op on values that the block has, with new weights or those of `shared`, which it adds to.
ValueId random_op(Dice& dice, Tracer& t, const std::vector<ValueId>& values,
                  std::vector<int>& shared, Model& model) {
  const ValueId x = dice.among(values), y = dice.among(values);
  const std::int64_t width = t.graph().shape(x).cols;
  const auto weight = [&](const std::vector<std::int64_t>& dims) {
    const int id = shared.empty() || !dice.one_in(3) ? -1 : dice.among(shared);
    if (id >= 0 && model.parameters[id].dims == dims) return t.use(id);
    shared.push_back(static_cast<int>(model.parameters.size()));
    std::optional<Split> split;
    if (dice.one_in(2)) split = {dims.size() == 2 && dice.one_in(2) ? Dim::rows : Dim::columns};
    const ValueId made = t.weight(std::to_string(shared.back()), dims, split);
    model.parameters.back().frozen = dice.one_in(6);
    return made;
  };
  const auto row_or = [&](ValueId other) { return dice.one_in(2) ? weight({width}) : other; };
  switch (dice.between(0, 7)) {
    case 0: return t.apply(ops::add, {x, row_or(y)});
    case 1: return t.apply(ops::multiply, {x, row_or(y)});
    case 2: return t.apply(ops::affine, {x}, {{"scale", 2}, {"shift", 1}});
    case 3: return t.apply(ops::activation, {x, kNone}, {{"function", Activation::tanh}});
    case 4: return t.dropout(x, 0.5);
    case 5:
      return t.apply(ops::norm, {x, weight({width}), row_or(kNone), kNone},
                     {{"eps", 1e-5}, {"centered", true}});
    default: return t.apply(ops::linear, {x, weight({width, width}), row_or(kNone)});
  }
}

/// Layers that no author would write: with dead ends, values that pass straight through, and
/// weights that are used twice or tied to any other layer.
Model tangled_model(Dice dice, ModelShape shape) {
  const int layers = std::exchange(shape.layers, 0);
  Model model = make_model(shape);
  std::vector<int> shared;
  for (int layer = 0; layer < layers; ++layer) {
    Tracer t(model, fmt::format("layers.{}", layer));
    std::vector values{t.input(shape.hidden)};
    if (shape.carries_embedding) values.push_back(t.input(shape.hidden, 1));
    for (int ops = dice.between(0, 8); ops > 0; --ops) {
      values.push_back(random_op(dice, t, values, shared, model));
    }
    std::vector outputs{values.back()};
    if (shape.carries_embedding) outputs.push_back(dice.among(values));
    t.finish(outputs);
    std::swap(model.blocks[layer + 1], model.blocks[layer + 2]);
  }
  return model;
}

void choose_schedule(Dice dice, Job& job) {
  ParallelConfig& parallel = job.parallel;
  parallel.schedule = dice.among({"gpipe", "1f1b", "interleaved", "breadth-first", "zero-bubble",
                                  "zero-bubble-v", "table.csv"});
  if (parallel.schedule == "interleaved" || parallel.schedule == "breadth-first") {
    parallel.virtual_stages = dice.between(1, 3);
  }
  if (parallel.schedule == "zero-bubble-v") parallel.virtual_stages = 2;
  int stages = parallel.pipeline * parallel.virtual_stages;
  if (is_table_file(parallel.schedule)) {
    stages += dice.between(0, 4);
    job.table = random_table(dice, parallel.pipeline, stages, job.micro_batches);
  }
  if (!dice.one_in(4)) return;
  parallel.stage_layers.resize(stages);
  for (int layer = 0; layer < job.shape.layers; ++layer) {
    ++parallel.stage_layers[dice.between(0, stages - 1)];
  }
}

/// The least that `parallel.window` may be.
std::int64_t smallest_window(const Job& job) {
  Compiled compiled(job);
  std::int64_t least = 0;
  for (const MeshView view : kMeshViews) {
    std::vector<std::int64_t> sizes(compiled.model.blocks.size());
    for (const ParameterGroup& group : compiled.column().groups.all) {
      for (const int block : group.blocks) sizes[block] += group.view == view ? group.size : 0;
    }
    least += std::ranges::max(sizes);
  }
  return least * size_of(job.target.dtype);
}

void choose_offload(Dice dice, Job& job) {
  if (!dice.one_in(3)) return;
  const auto tier = [&] { return dice.among({Offload::none, Offload::cpu, Offload::nvme}); };
  job.offload = {tier(), tier(), tier()};
  job.offload.device_share = dice.among({0.0, 0.0, 0.3, 1.0});
  job.first_spilled = dice.between(0, 8);
}

void choose_mesh(Dice dice, Job& job) {
  ParallelConfig& parallel = job.parallel;
  const bool large = dice.one_in(4);
  parallel.tensor = large ? dice.among({1, 2, 4, 8}) : dice.among({1, 1, 2, 2, 3, 4});
  parallel.pipeline = large ? dice.among({1, 2, 4, 8, 16}) : dice.between(1, 4);
  const int most_data = (large ? kMostRanks : kMostWholeRanks) / job.ranks();
  job.data = large && dice.one_in(2) ? most_data
                                     : dice.between(1, large ? most_data : std::min(most_data, 6));
  parallel.sequence = dice.one_in(2);
}

void choose_batch(Dice dice, Job& job) {
  const ParallelConfig& parallel = job.parallel;
  job.seq_len = parallel.sequence ? parallel.tensor * dice.between(1, 4) : dice.between(1, 9);
  job.micro_batch = dice.between(1, 3);
  job.micro_batches = dice.one_in(8) ? dice.between(6, 17) : dice.between(1, 5);
}

void choose_target(Dice dice, Job& job) {
  job.target = {.dtype = dice.among({DType::f32, DType::bf16}),
                .row_padding = dice.among({0, 64}),
                .loss_rows = dice.among({0, 3, 8}),
                .is_host = dice.one_in(2)};
  job.target.uses_nccl = !job.target.is_host;
}

void choose_zero(Dice dice, Job& job) {
  ParallelConfig& parallel = job.parallel;
  parallel.zero = dice.between(0, 3);
  if (parallel.zero > 0 && dice.one_in(2)) {
    parallel.shard_group = std::gcd(job.data, dice.among({1, 2, 3, 4, 8, 64}));
  }
  if (parallel.zero >= 2 && dice.one_in(2)) {
    parallel.window = smallest_window(job) * dice.among({2, 3, 4, 7}) / 2;
  }
}

/// Turns some data ranks into context ranks, or adds them.
void choose_context(Dice dice, Job& job) {
  const int context = job.parallel.context = dice.among({1, 2, 2, 3, 4});
  job.data = std::max(1, job.data / context);
  job.seq_len = job.parallel.tensor * 2 * context * dice.between(1, 2);
  job.micro_batch = std::min(job.micro_batch, 2);
  job.micro_batches = std::min(job.micro_batches, 4);
  job.shape.positions = job.seq_len;
  job.shape.window = dice.among({0, 3});
  job.document_mask = dice.one_in(2);
}

void choose_experts(Dice dice, Job& job) {
  ParallelConfig& parallel = job.parallel;
  ModelShape& shape = job.shape;
  parallel.expert = std::gcd(job.ranks() / parallel.pipeline, dice.among({1, 2, 4, 6, 8, 12}));
  parallel.expert_transfer = dice.among({ExpertTransfer::all_gather, ExpertTransfer::all_to_all});
  shape.layers = std::clamp(shape.layers, 1, 4);
  shape.experts = parallel.expert * dice.between(1, 3);
  shape.experts_per_token = std::min(shape.experts, dice.between(1, 4));
  shape.sparse_every = dice.among({1, 1, 2});
  shape.has_shared_expert = dice.one_in(3);
  shape.norms_experts = dice.one_in(4);
  shape.balance =
      dice.among({Balance::none, Balance::by_batch, Balance::by_sequence, Balance::by_bias});
  if (dice.one_in(6))
    job.frozen.emplace_back(dice.among({"*.experts.*", "*.router.*", "*.down.*"}));
}

void choose_links(Dice dice, Job& job) {
  ParallelConfig& parallel = job.parallel;
  parallel.overlap = dice.one_in(2);
  if (dice.one_in(2)) return;
  job.target.node_ranks = dice.among({1, 2, 2, 3, 4, 4, 6, 8, 8});
  parallel.two_level = true;
  parallel.keep_in_node = dice.one_in(2);
  parallel.compress = dice.among({Compression::none, Compression::int8});
}

enum class Kind : std::uint8_t { dense, tangled, five_axes };

Job random_job(const Dice& dice, Kind kind) {
  Job job;
  choose_mesh(dice.of("mesh"), job);
  choose_batch(dice.of("batch"), job);
  choose_target(dice.of("target"), job);
  job.recompute =
      dice.of("recompute").among({Recompute::none, Recompute::selective, Recompute::full});
  job.purpose = dice.of("purpose").one_in(5) ? Purpose::evaluate : Purpose::train;
  job.poison = dice.of("poison").one_in(4);
  choose_model(dice.of("model"), job);
  if (kind == Kind::five_axes) {
    choose_context(dice.of("context"), job);
    choose_experts(dice.of("experts"), job);
  }
  if (kind == Kind::tangled) {
    job.shape.hidden += job.parallel.tensor;
    job.frozen.clear();
    job.trace = [dice](const ModelShape& shape) { return tangled_model(dice.of("tangle"), shape); };
  }
  choose_schedule(dice.of("schedule"), job);
  choose_links(dice.of("links"), job);
  choose_zero(dice.of("zero"), job);
  choose_offload(dice.of("offload"), job);
  return job;
}

void verify_column(Compiled& compiled, int data, int tensor, std::vector<Program>& programs) {
  const Compiler& compiler = compiled.column(data, tensor);
  for (int rank = 0; rank < compiled.layout.mesh.size(MeshAxis::pipeline); ++rank) {
    verify_rank(compiler, programs.emplace_back(compiler.link(rank, compiled.job.poison)));
  }
}

bool owns_each_element_once(Compiled& compiled) {
  const std::vector<Parameter>& parameters = compiled.model.parameters;
  std::vector<std::vector<Range>> pieces(parameters.size());  // of the logical elements
  for (int rank = 0; rank < compiled.job.ranks(); ++rank) {
    const Compiler& compiler = compiled.compiler_of(rank);
    for (const GroupState& state :
         compiler.state(compiled.layout.mesh.index(rank, MeshAxis::pipeline)).groups) {
      const Range* owned = state.owned.data();
      for (const Member& member : compiler.groups.all[state.group].members) {
        const int parameter = member.parameter;
        const Box box = member.box;
        for (std::int64_t row = 0; row < box.rows.size(); ++row) {
          const std::int64_t first = member.elements.begin + row * box.cols.size();
          const Range part = intersect(*owned, {first, first + box.cols.size()});
          const std::int64_t shift =
              (box.rows.begin + row) * parameters[parameter].shape().cols + box.cols.begin - first;
          if (!part.empty()) pieces[parameter].push_back({part.begin + shift, part.end + shift});
        }
        ++owned;
      }
    }
  }
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    std::sort(pieces[i].begin(), pieces[i].end(),
              [](Range a, Range b) { return a.begin < b.begin; });
    std::int64_t end = 0;
    for (const Range piece : pieces[i]) {
      if (piece.begin != std::exchange(end, piece.end)) return false;
    }
    if (end != parameters[i].shape().size()) return false;
  }
  return true;
}

/// Returns the digest of the programs that were verified.
random::Key verify_job(Dice dice, const Job& job) {
  Compiled compiled(job);
  const Mesh& mesh = compiled.layout.mesh;
  const int data = dice.between(0, mesh.size(kTokenAxes) - 1),
            tensor = dice.between(0, mesh.size(MeshAxis::tensor) - 1);
  std::set<std::pair<int, int>> columns;
  if (mesh.size() <= kMostWholeRanks) {
    for (int i = 0; i < mesh.size(kStageAxes); ++i)
      columns.emplace(i % mesh.size(kTokenAxes), i / mesh.size(kTokenAxes));
    CHECK(owns_each_element_once(compiled));
  } else {
    // A tensor neighbour, a rank of the same shard group, and a replica.
    columns = {
        {data, tensor},
        {data, mesh.size(MeshAxis::tensor) - 1 - tensor},
        {std::min(data ^ 1, mesh.size(kTokenAxes) - 1), tensor},
        {(data + compiled.layout.mesh.size(MeshAxis::shard)) % mesh.size(kTokenAxes), tensor}};
  }
  std::vector<Program> programs;
  for (const auto& [at_data, at_tensor] : columns) {
    verify_column(compiled, at_data, at_tensor, programs);
  }
  verify_transfers(programs);
  const random::Key digest = digest_of(programs);

  programs.clear();
  for (int rank = 0; rank < mesh.size(MeshAxis::pipeline); ++rank) {
    programs.push_back(compiled.column(data, tensor).outline(rank));
  }
  verify_transfers(programs);
  return digest;
}

}  // namespace

TEST_CASE("random layouts compile to programs that the verifier accepts") {
  RecordedDigests digests("layouts");
  int most_ranks = 0;
  for (int seed = 0; seed < kLayouts; ++seed) {
    CAPTURE(seed);
    const Dice dice(seed);
    const Job job = random_job(dice, Kind::dense);
    digests.check_next(verify_job(dice.of("ranks"), job));
    most_ranks = std::max(most_ranks, job.ranks());
  }
  CHECK(most_ranks == kMostRanks);
}

TEST_CASE("random graphs compile to programs that the verifier accepts") {
  RecordedDigests digests("graphs");
  for (int seed = kLayouts; seed < kLayouts + kGraphs; ++seed) {
    CAPTURE(seed);
    const Dice dice(seed);
    digests.check_next(verify_job(dice.of("ranks"), random_job(dice, Kind::tangled)));
  }
}

TEST_CASE("random layouts of five axes compile to programs that the verifier accepts") {
  RecordedDigests digests("five-axes");
  int with_all_five = 0;
  for (int seed = kLayouts + kGraphs; seed < kLayouts + kGraphs + kFiveAxes; ++seed) {
    CAPTURE(seed);
    const Dice dice(seed);
    const Job job = random_job(dice, Kind::five_axes);
    digests.check_next(verify_job(dice.of("ranks"), job));
    const ParallelConfig& sizes = job.parallel;
    with_all_five +=
        std::min({sizes.pipeline, job.data, sizes.context, sizes.tensor, sizes.expert}) > 1;
  }
  CHECK(with_all_five > kFiveAxes / 10);
}

TEST_CASE("sampling programs verify") {
  RecordedDigests digests("sampling");
  for (int seed = 0; seed < 50; ++seed) {
    CAPTURE(seed);
    const Dice dice(seed);
    Job job{.micro_batches = 1, .purpose = Purpose::sample, .poison = dice.of("poison").one_in(2)};
    job.target.dtype = dice.of("target").among({DType::f32, DType::bf16});
    choose_model(dice.of("model"), job);
    digests.check_next(verify_job(dice.of("ranks"), job));
  }
}

}  // namespace sennit::test
