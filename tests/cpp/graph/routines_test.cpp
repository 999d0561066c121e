#include <algorithm>

#include "catch.h"
#include "graph/compile_blocks.h"
#include "models.h"

namespace sennit::test {
namespace {

using Names = std::vector<std::string_view>;
constexpr int kLayer = 1;  // the first layer's block

auto compile(const Model& model, BlockOptions options = {}) {
  options.seq_len = 16;
  options.micro_batch = 4;
  return compile_blocks(model, options);
}

const Routine& routine(const CompiledBlock& block, Phase phase) {
  return block.routines[index_of(phase)];
}

Names names(const CompiledBlock& block, Phase phase) {
  Names found;
  for (const RoutineStep& step : routine(block, phase).steps) found.push_back(step.op->name);
  return found;
}

std::int64_t count(const CompiledBlock& block, Phase phase, std::string_view op) {
  const Names all = names(block, phase);
  return std::count(all.begin(), all.end(), op);
}

std::int64_t count(const CompiledBlock& block, std::string_view op) {
  std::int64_t total = 0;
  for (const Phase phase : kPhases) total += count(block, phase, op);
  return total;
}

std::int64_t bytes_of(const CompiledBlock& block, Phase phase, Slot::Kind kind) {
  std::int64_t bytes = 0;
  for (const Routine::Need& need : routine(block, phase).frame) {
    if (need.slot.kind == kind) bytes += need.bytes;
  }
  return bytes;
}

/// Llama, with another layer in place of its own.
template <class Forward>
Model with_layer(const Forward& forward) {
  Model model = make_model({.layers = 0});
  Tracer t(model, "layer");
  t.finish({forward(t, t.input(32))});
  std::swap(model.blocks[1], model.blocks[2]);
  return model;
}

}  // namespace

TEST_CASE("a Llama layer has four matmuls, one rotary, no copies, and no add of its own") {
  const auto blocks = compile(make_model({.kv_heads = 2}));
  const CompiledBlock& layer = *blocks[kLayer];
  CHECK(names(layer, Phase::forward) == Names{"norm", "linear", "rotary", "attention", "linear",
                                              "norm", "linear", "activation", "linear"});
  const std::vector<RoutineStep>& steps = routine(layer, Phase::forward).steps;
  CHECK(steps[1].inputs[1].view.shape == Shape{DType::f32, 32 + 16 + 16, 32});
  CHECK(steps[2].outputs[0].view.shape.cols == 32 + 16);
  CHECK(steps[2].outputs[0].alias_id == steps[1].outputs[0].alias_id);
  CHECK(steps[5].inputs[3].slot >= 0);
  CHECK(steps[6].inputs[1].view.shape == Shape{DType::f32, 2 * 64, 32});
  CHECK(steps[7].inputs[1].slot >= 0);
  CHECK(steps[8].inputs.at(3).slot >= 0);
  CHECK(names(layer, Phase::backward) ==
        Names{"linear_input_gradient", "linear_weight_gradient", "activation_backward",
              "linear_input_gradient", "linear_weight_gradient", "norm_backward",
              "linear_input_gradient", "linear_weight_gradient", "attention_backward", "rotary",
              "linear_input_gradient", "linear_weight_gradient", "norm_backward"});
}

TEST_CASE("queries and keys with norms of their own turn in one kernel, and are not copied") {
  const Model model = with_layer([](Tracer& t, ValueId x) {
    std::vector qkv{t.linear("q", x, 32, {}), t.linear("k", x, 16, {}), t.linear("v", x, 16, {})};
    for (const int i : {0, 1}) {
      qkv[i] = t.apply(ops::norm, {qkv[i], t.weight(fmt::format("gain{}", i), {8}), kNone, kNone},
                       {{"eps", 1e-5}, {"centered", false}, {"head_dim", 8}});
    }
    const ValueId table = t.graph().read({Slot::Kind::constant, 0}, {DType::f32, 64, 8});
    for (const int i : {0, 1}) {
      qkv[i] = t.apply(ops::rotary, {qkv[i], t.graph().read(columns::positions), table},
                       {{"inverse", false}});
    }
    const Model usual = make_model({});
    const std::vector<Node>& nodes = usual.blocks[kLayer].graph.nodes;
    const Node& attention = *std::ranges::find(nodes, &ops::attention, &Node::op);
    qkv.resize(attention.inputs.size(), kNone);
    return t.linear("o", t.apply(ops::attention, qkv, attention.attributes), 32, {});
  });
  const Keep keep = GENERATE(Keep::all, Keep::costly, Keep::inputs);
  const auto blocks = compile(model, {.keep = keep});
  CHECK(count(*blocks[kLayer], "rotary") == (keep == Keep::all ? 2 : 3));
  CHECK(count(*blocks[kLayer], "copy") == 0);
}

TEST_CASE("no layout makes a layer copy, clear or multiply more than it has to") {
  const Family family = GENERATE(Family::gpt2, Family::llama);
  const AxisPlace tensor = GENERATE(AxisPlace{}, AxisPlace{4, 1}, AxisPlace{4, 3, true});
  const BlockOptions options{.place = on_tensor_axis(tensor),
                             .dtype = GENERATE(DType::f32, DType::bf16),
                             .keep = GENERATE(Keep::all, Keep::costly),
                             .split_backward = GENERATE(false, true)};
  CAPTURE(family, tensor.size, tensor.splits_tokens, options.keep, options.split_backward);
  const auto blocks = compile(make_model({.family = family, .kv_heads = 2, .ffn = 70}), options);
  const CompiledBlock& layer = *blocks[kLayer];
  CHECK(count(layer, "copy") == 0);
  CHECK(count(layer, "fill") == 0);
  for (const char* product : {"linear", "linear_input_gradient", "linear_weight_gradient"}) {
    CHECK(count(layer, product) == 4);
  }
  // Megatron's counts, with the gathered inputs of two matmuls made again for their gradients.
  CHECK(count(layer, "all_reduce") == (tensor.size > 1 && !tensor.splits_tokens ? 4 : 0));
  CHECK(count(layer, "reduce_scatter") == (tensor.splits_tokens ? 4 : 0));
  CHECK(count(layer, "all_gather") == (tensor.splits_tokens ? 6 : 0));
}

TEST_CASE("attention reads the positions only where documents are masked") {
  const bool masked = GENERATE(false, true);
  const AxisPlace tensor = GENERATE(AxisPlace{}, AxisPlace{2, 1, true});
  const auto blocks = compile(make_model({.family = Family::gpt2}),
                              {.place = on_tensor_axis(tensor), .document_mask = masked});
  for (const Phase phase : {Phase::forward, Phase::backward}) {
    CHECK(bytes_of(*blocks[kLayer], phase, Slot::Kind::batch) == (masked ? 64 * 4 : 0));
  }
}

TEST_CASE("equal blocks share one compilation") {
  Model model = make_model({.layers = 4, .dropout = 0.1});
  auto blocks = compile(model);
  CHECK((blocks[1] == blocks[2] && blocks[2] == blocks[3] && blocks[3] == blocks[4]));
  freeze(model, {"layers.1.o.*"});
  blocks = compile(model);
  CHECK((blocks[1] != blocks[2] && blocks[1] == blocks[3]));
}

TEST_CASE("W takes the weights' matmuls, and B only what the inputs need") {
  const Model model = make_model({.family = GENERATE(Family::gpt2, Family::llama)});
  const auto joined = compile(model), split = compile(model, {.split_backward = true});
  for (const auto& block : joined) CHECK(names(*block, Phase::weight).empty());

  const CompiledBlock& layer = *split[kLayer];
  CHECK(count(layer, Phase::backward, "linear_input_gradient") == 4);
  CHECK(count(layer, Phase::weight, "linear_weight_gradient") == 4);
  CHECK(count(layer, Phase::weight, "column_sum") + 4 == names(layer, Phase::weight).size());
  CHECK(routine(layer, Phase::backward).flops + routine(layer, Phase::weight).flops ==
        routine(*joined[kLayer], Phase::backward).flops);
  CHECK(names(*split[0], Phase::backward).empty());
  CHECK(count(*split[0], Phase::weight, "embedding_gradient") > 0);
}

TEST_CASE("recomputation saves less, and costs more") {
  const Model model = make_model({.family = GENERATE(Family::gpt2, Family::llama)});
  const AxisPlace tensor = GENERATE(AxisPlace{}, AxisPlace{2, 0, true});
  const auto layer = [&](Keep keep) {
    return *compile(model, {.place = on_tensor_axis(tensor), .keep = keep})[kLayer];
  };
  const auto saved = [&](Keep keep) {
    return bytes_of(layer(keep), Phase::forward, Slot::Kind::saved);
  };
  CHECK(saved(Keep::inputs) == 0);
  CHECK(saved(Keep::inputs) < saved(Keep::costly));
  CHECK(saved(Keep::costly) < saved(Keep::all));
  const auto flops = [&](Keep keep) { return routine(layer(keep), Phase::backward).flops; };
  CHECK(flops(Keep::costly) == flops(Keep::all));
  CHECK(flops(Keep::inputs) > flops(Keep::all));
}

TEST_CASE("frozen weights prune the backward pass") {
  Model model = make_model({.layers = 3});
  freeze(model,
         {"embedding.*", "layers.0.*", "layers.1.*norm*", "layers.1.?.weight", "layers.2.*"});
  const auto blocks = compile(model);
  for (const int block : {0, 1}) {
    CHECK(names(*blocks[block], Phase::backward).empty());
    CHECK(bytes_of(*blocks[block], Phase::forward, Slot::Kind::saved) == 0);
  }
  // Only the feed-forward weights learn, so nothing goes back past them.
  CHECK(!blocks[2]->passes_gradient);
  CHECK(names(*blocks[2], Phase::backward) == Names{"linear_input_gradient",
                                                    "linear_weight_gradient", "activation_backward",
                                                    "linear_weight_gradient"});
  CHECK(blocks[3]->passes_gradient);
  CHECK(count(*blocks[3], "linear_input_gradient") == 4);
  CHECK(bytes_of(*blocks[3], Phase::backward, Slot::Kind::weight_gradient) == 0);
}

TEST_CASE("whole logits never exist, and none is computed twice") {
  const int vocabulary = 1024, tokens = 64, rows = 8;
  const BlockOptions options{.purpose = GENERATE(Purpose::train, Purpose::evaluate),
                             .place = on_tensor_axis(GENERATE(AxisPlace{}, AxisPlace{2, 1, true})),
                             .keep = GENERATE(Keep::all, Keep::costly, Keep::inputs),
                             .split_backward = GENERATE(false, true),
                             .loss_rows = rows};
  Model model = make_model({.vocab = vocabulary});
  if (GENERATE(false, true)) {  // with a z-loss
    Block& last = model.blocks.back();
    const ValueId z = last.graph.apply(ops::logsumexp, last.graph.outputs);
    last.terms.push_back({last.graph.apply(ops::multiply, {z, z})});
    model.metrics.push_back({"z", true});
  }
  const auto blocks = compile(model, options);
  const CompiledBlock& head = *blocks.back();
  CHECK(count(head, "linear") == tokens / rows);
  CHECK(count(head, Phase::forward, "linear_weight_gradient") ==
        (options.purpose == Purpose::train ? tokens / rows : 0));
  for (const Phase phase : kPhases) {
    const std::int64_t logits = std::int64_t{tokens} * vocabulary / options.place.tensor().size * 4;
    CHECK(bytes_of(head, phase, Slot::Kind::scratch) + bytes_of(head, phase, Slot::Kind::saved) <
          logits / 2);
  }
}

TEST_CASE("each head is taken in chunks, however it is written and wherever it is") {
  constexpr int kVocabulary = 1024, kTokenCount = 64, kRows = 8;
  const AxisPlace tensor = GENERATE(AxisPlace{}, AxisPlace{2, 1, true});
  const auto head = [](Tracer& t, ValueId x, const std::string& name) {
    return t.linear(name, t.norm(name + "_norm", x, false), kVocabulary, Split{});
  };
  const auto loss = [](Tracer& t, ValueId logits) {
    return t.apply(ops::token_loss, {logits, t.graph().read(columns::targets)});
  };
  Model model = make_model({.layers = 0, .vocab = kVocabulary});
  model.blocks.pop_back();
  model.metrics.push_back({"second", true});
  Tracer t(model, "head");
  const ValueId x = t.input(32);
  int heads = 1;
  SECTION("x @ w") {
    t.finish({t.apply(ops::matmul, {x, t.weight("w", {32, kVocabulary}, Split{Dim::columns})})});
  }
  SECTION("with dropout") { t.finish({t.dropout(head(t, x, "a"), 0.1)}); }
  SECTION("a sum of two") {
    t.finish({t.apply(ops::add, {head(t, x, "a"), head(t, x, "b")})});
    heads = 2;
  }
  SECTION("a second head") {
    const ValueId second = loss(t, head(t, x, "a"));
    t.finish({head(t, x, "b")});
    model.blocks.back().terms.push_back({second});
    heads = 2;
  }
  SECTION("in an earlier block") {
    const ValueId early = loss(t, head(t, x, "a"));
    t.finish({x});
    model.blocks.back().terms.push_back({early});
    Tracer last(model, "last");
    last.finish({head(last, last.input(32), "b")});
  }
  const auto blocks = compile(model, {.place = on_tensor_axis(tensor), .loss_rows = kRows});
  CHECK(warnings_of(blocks).empty());
  CHECK(count(*blocks[1], Phase::forward, "linear_weight_gradient") == heads * kTokenCount / kRows);
  for (const Phase phase : kPhases) {
    CHECK(bytes_of(*blocks[1], phase, Slot::Kind::scratch) +
              bytes_of(*blocks[1], phase, Slot::Kind::saved) <
          heads * kTokenCount * kVocabulary / tensor.size * 4 / 2);
  }
}

TEST_CASE("logits that have to stay whole are reported, with the reason") {
  const auto warning = [](const Model& model, AxisPlace tensor = {}) {
    CHECK(warnings_of(compile(model, {.place = on_tensor_axis(tensor), .loss_rows = 64})).empty());
    const auto all = warnings_of(compile(model, {.place = on_tensor_axis(tensor), .loss_rows = 8}));
    REQUIRE(all.size() == 1);
    return all[0];
  };
  Model model = make_model({.layers = 0});
  SECTION("the head is in the block before") {
    Tracer last(model, "last");
    last.finish({last.input(96)});
    CHECK_THAT(warning(model), mentions("stored whole (24") && mentions("no matmul of this block"));
  }
  SECTION("the head is split by row") {
    model.parameters.back().split = Split{Dim::columns};
    CHECK_THAT(warning(model, {2, 0, true}), mentions("split the head by column"));
    CHECK(warnings_of(compile(model, {.place = on_tensor_axis({2, 0}), .loss_rows = 8})).empty());
  }
}

TEST_CASE("a chunk's loss and gradient are one kernel, unless the gradient has to wait") {
  Model model = make_model({});
  const auto kernels = [&](AxisPlace tensor) {
    const auto blocks = compile(model, {.place = on_tensor_axis(tensor), .loss_rows = 32});
    return std::array{count(*blocks.back(), "logsumexp"), count(*blocks.back(), "cross_entropy"),
                      count(*blocks.back(), "cross_entropy_backward")};
  };
  using Counts = std::array<std::int64_t, 3>;
  CHECK(kernels({}) == Counts{0, 0, 2});
  CHECK(kernels({2, 1}) == Counts{2, 2, 2});  // for the other ranks' parts of the vocabulary

  Block& last = model.blocks.back();
  const ValueId loss =
      last.graph.apply(ops::token_loss, {last.graph.outputs[0], last.graph.read(columns::targets)});
  model.metrics.push_back({"", true});
  model.has_own_loss = true;
  last.terms = {{last.graph.apply(ops::affine, {loss}, {{"scale", 0.5}, {"shift", 0}})}};
  CHECK(kernels({}) == Counts{0, 0, 2});
  last.terms = {{last.graph.apply(ops::multiply, {loss, loss})}};
  CHECK(kernels({}) == Counts{2, 2, 2});  // for the loss itself
}

TEST_CASE("chunks are as few and as equal as their multiple allows") {
  const auto chunks = [](int tokens) {
    const auto blocks = compile_blocks(
        make_model({.layers = 0}),
        {.seq_len = tokens, .micro_batch = 1, .loss_rows = 8192, .loss_row_multiple = 128});
    std::vector<std::int64_t> rows;
    for (const RoutineStep& step : routine(*blocks.back(), Phase::forward).steps) {
      if (step.op == &ops::linear) rows.push_back(step.outputs[0].view.shape.rows);
    }
    return rows;
  };
  using Rows = std::vector<std::int64_t>;
  CHECK(chunks(1000) == Rows{1000});
  CHECK(chunks(8192) == Rows{8192});
  CHECK(chunks(9000) == Rows{4608, 4392});
  CHECK(chunks(20480) == Rows{6912, 6784, 6784});
  CHECK(chunks(32768) == Rows(4, 8192));
}

TEST_CASE("evaluation and sampling have no dropout and no backward pass") {
  const Purpose purpose = GENERATE(Purpose::evaluate, Purpose::sample);
  const auto blocks = compile(make_model({.dropout = 0.5}), {.purpose = purpose});
  for (const auto& block : blocks) {
    CHECK(names(*block, Phase::backward).empty());
    CHECK(bytes_of(*block, Phase::forward, Slot::Kind::saved) == 0);
    CHECK(count(*block, "dropout") == 0);
  }
  CHECK(routine(*blocks[kLayer], Phase::forward).steps[3].attributes.get<double>("rate") == 0);
  CHECK(blocks.back()->outputs.size() == (purpose == Purpose::sample ? 1 : 0));
}

// The tracer that calls `Graph::add` knows the line, and puts it in front.
TEST_CASE("a mistake of shape is refused as the op is added, with the shapes") {
  const auto refusal = [](const auto& forward) { return message_of([&] { with_layer(forward); }); };
  CHECK_THAT(
      refusal([](Tracer& t, ValueId x) {
        return t.apply(ops::linear, {t.norm("norm", x, false), t.weight("w", {8, 24}), kNone});
      }),
      mentions("[tokens, 32]") && mentions("24 features"));
  CHECK_THAT(refusal([](Tracer& t, ValueId x) {
               return t.apply(ops::add, {x, t.linear("up", x, 48, {})});
             }),
             mentions("[tokens, 32] and [tokens, 48]"));
  CHECK_THAT(refusal([](Tracer& t, ValueId x) {
               return t.apply(ops::embedding, {x, t.weight("table", {8, 32})});
             }),
             mentions("takes ids"));
}

TEST_CASE("a mistake of sharding names the author's line") {
  const auto refusal = [](int ranks, const auto& forward) {
    const Model model = with_layer(forward);
    compile(model);
    return message_of([&] { compile(model, {.place = on_tensor_axis({ranks})}); });
  };
  CHECK_THAT(
      refusal(4,
              [](Tracer& t, ValueId x) {
                return t.apply(
                    ops::attention, {x, x, x, kNone, kNone, kNone},
                    {{"head_dim", 16}, {"scale", 1}, {"window", 0}, {"rate", 0}, {"site", 0}});
              }),
      mentions("model.py:1: attention on 4 tensor ranks") && mentions("cannot be split"));
  CHECK_THAT(
      refusal(
          4,
          [](Tracer& t, ValueId x) {
            const ValueId table = t.graph().read({Slot::Kind::constant, 0}, {DType::f32, 64, 16});
            return t.apply(
                ops::rotary,
                {t.linear("q", x, 32, Split{}), t.graph().read(columns::positions), table},
                {{"inverse", false}});
          }),
      mentions("model.py:2: rotary on 4 tensor ranks") && mentions("given its heads"));
}

TEST_CASE("a model whose blocks do not join up is refused by the block's name") {
  const Model model = with_layer([](Tracer& t, ValueId) { return t.weight("w", {4, 32}); });
  CHECK_THAT(message_of([&] { check_model(model, 16); }), mentions("'layer' returns [4, 32]"));
}

}  // namespace sennit::test
