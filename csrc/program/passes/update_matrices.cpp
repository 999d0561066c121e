// The update of a rule that needs whole matrices, such as Muon. Its state stays sharded, and its
// first and last kernels go tile by tile as any update's. In between, each matrix of directions
// travels to one owner and back:
//
//     muon_direction    gradients, momentum -> directions, for the rank's shard
//     exchange          their pieces -> the owners' whole matrices
//     orthogonalize     each matrix that the rank owns
//     exchange          its pieces -> the directions of all who have them
//     muon              directions -> weights
//
// Groups go in waves, and three are under way at once, so one's transfers run beside another's
// matmuls. A rank that shares its matrices with no other works on them where they lie.

#include <algorithm>
#include <map>
#include <utility>

#include "program/matrix_owners.h"
#include "program/passes/tile_updater.h"

namespace sennit::passes {
namespace {

/// What one rank has of a matrix.
struct MatrixPiece {
  Range elements;          ///< of its group
  std::int64_t first = 0;  ///< as in a `Route`
};

class WaveUpdate {
 public:
  /// `others` are the groups of each tensor rank, as far as they have been needed.
  WaveUpdate(const PassContext& context, Program& program, const Wave& wave,
             std::map<int, Groups>& others)
      : compiler_(context.compiler),
        mesh_(compiler_.layout.mesh),
        dtype_(compiler_.layout.target.dtype),
        program_(program),
        wave_(wave),
        others_(others),
        channel_{wave.view == MeshView::dense ? "matrices" : "expert matrices",
                 mesh_.group(program.rank, matrix_axes(wave.view))},
        self_(channel_.index_of(program.rank)) {}

  bool is_shared() const { return channel_.ranks.size() > 1; }

  void begin(TileUpdater& updater) {
    for (const GroupState* state : wave_.groups) {
      const Range shard = state->shard;
      const int buffer = program_.add(
          {Role::window, shard.size() * size_of(dtype_), Tier::device, state->group, shard.begin});
      const Store directions = directions_[state->group] = {buffer, dtype_, shard.begin};
      for (const UpdateTile& tile : updater.cut(*state)) {
        updater.find_directions(tile, directions);
        tiles_.push_back(tile);
      }
    }
    for (const OwnedMatrix& matrix : wave_.matrices) {
      wholes_.push_back(matrix.owner == self_ ? make_whole(matrix) : Store{});
    }
    if (is_shared()) exchange(Access::write);
  }

  void transform() {
    for (std::size_t i = 0; i < wholes_.size(); ++i) {
      if (wholes_[i]) transform(wave_.matrices[i], wholes_[i]);
    }
    if (is_shared()) exchange(Access::read);
  }

  void finish(TileUpdater& updater) {
    // Had the next wave taken their memory, it would have waited for their way back.
    for (const Store& whole : wholes_) {
      if (whole && is_shared())
        program_.instructions.push_back({Hold{}, {whole.at({}, Access::read)}});
    }
    for (const UpdateTile& tile : tiles_) updater.update(tile, directions_[tile.state->group]);
  }

 private:
  const ParameterGroup& group_of(const OwnedMatrix& matrix) const {
    return compiler_.groups.all[matrix.group];
  }
  const Member& member_of(const OwnedMatrix& matrix) const {
    return group_of(matrix).members[matrix.member];
  }

  /// It counts elements as the parameter does.
  Store make_whole(const OwnedMatrix& matrix) {
    if (is_shared()) {
      const int buffer = program_.add({Role::window, matrix.elements().size() * size_of(dtype_)});
      return {buffer, dtype_, matrix.first};
    }
    const MatrixPiece all = piece_of(matrix, program_.rank);
    return {directions_[matrix.group].buffer, dtype_, all.first - all.elements.begin};
  }

  /// A split may be uneven, so another tensor rank's members may lie elsewhere in the group.
  const Member& member_on(const OwnedMatrix& matrix, int rank) {
    const int tensor_rank = mesh_.index(rank, MeshAxis::tensor);
    if (wave_.view == MeshView::experts || tensor_rank == compiler_.place.tensor().rank) {
      return member_of(matrix);
    }
    const auto [known, is_new] = others_.try_emplace(tensor_rank);
    if (is_new) {
      known->second =
          group_parameters(compiler_.model, compiler_.rules, compiler_.blocks, compiler_.layout,
                           compiler_.optimizer, compiler_.layout.place_of(rank));
    }
    return known->second.all[matrix.group].members[matrix.member];
  }

  MatrixPiece piece_of(const OwnedMatrix& matrix, int rank) {
    const ParameterGroup& group = group_of(matrix);
    const Member& member = member_on(matrix, rank);
    const std::int64_t shift =
        joined_offset(compiler_.model.parameters[member.parameter], member.box) -
        member.elements.begin;
    const Range shard = compiler_.layout.shard_of(rank, group.sharded_over, group.elements());
    const Range elements = intersect(intersect(member.elements, shard),
                                     {matrix.first - shift, matrix.elements().end - shift});
    return {elements, elements.begin + shift};
  }

  /// Of the ranks that have the same piece, the owner takes it from the one most like itself.
  bool supplies(const OwnedMatrix& matrix, int rank) const {
    const int owner = channel_.ranks[matrix.owner];
    const MeshAxes replicas = group_of(matrix).replicated_over;
    if (mesh_.index(rank, replicas) != mesh_.index(owner, replicas)) return false;
    if (wave_.view == MeshView::experts) return true;
    const int copies =
        compiler_.place.tensor().copies(member_of(matrix).placements[MeshAxis::tensor]);
    return mesh_.index(rank, MeshAxis::tensor) % copies ==
           mesh_.index(owner, MeshAxis::tensor) % copies;
  }

  /// To the owners if that writes their matrices, and else back.
  void exchange(Access of_wholes) {
    const bool is_outward = of_wholes == Access::write;
    Instruction transfer{
        Transfer::exchange, {}, program_.stream(channel_), {.group = wave_.groups[0]->group}};
    for (std::size_t i = 0; i < wholes_.size(); ++i) {
      const OwnedMatrix& matrix = wave_.matrices[i];
      const auto travelling = [&](int rank) {
        return !is_outward || supplies(matrix, rank) ? piece_of(matrix, rank) : MatrixPiece{};
      };
      const auto add = [&](const Operand& operand, int peer, const MatrixPiece& piece) {
        if (piece.elements.empty()) return;
        transfer.operands.push_back(operand);
        transfer.routes.push_back({peer, member_of(matrix).parameter, piece.first});
      };
      const MatrixPiece own = travelling(program_.rank);
      add(directions_[matrix.group].at(own.elements, is_outward ? Access::read : Access::write),
          matrix.owner, own);
      for (int peer = 0; wholes_[i] && peer < channel_.ranks.size(); ++peer) {
        const MatrixPiece piece = travelling(channel_.ranks[peer]);
        add(wholes_[i].at({piece.first, piece.first + piece.elements.size()}, of_wholes), peer,
            piece);
      }
    }
    program_.instructions.push_back(std::move(transfer));
  }

  void transform(const OwnedMatrix& matrix, const Store& whole) {
    const UpdateRule::MatrixStep& step = *group_of(matrix).rule->matrix_step;
    // A CPU has no faster matmul for bf16 that is worth its rounding.
    const DType working = compiler_.layout.target.is_host ? DType::f32 : dtype_;
    const std::int64_t bytes = step.scratch_bytes({working, matrix.rows, matrix.cols});
    const Operand scratch = flat(program_.add({Role::window, bytes}), DType::f32, 0,
                                 bytes / size_of(DType::f32), Access::write);
    const Placement placement = member_of(matrix).placements[MeshAxis::tensor];
    const Attributes attributes{
        {"rows", matrix.rows},
        {"columns", matrix.cols},
        {"column_parts", placement.splits(Dim::columns) ? placement.parts : 1}};
    program_.instructions.push_back(launch(
        step.on_matrix, {}, {whole.at(matrix.elements(), Access::update), scratch}, attributes));
    program_.instructions.back().origin.group = matrix.group;
  }

  const Compiler& compiler_;
  const Mesh& mesh_;
  const DType dtype_;
  Program& program_;
  const Wave& wave_;
  std::map<int, Groups>& others_;
  const Channel channel_;
  const int self_;
  std::map<int, Store> directions_;  // by group
  std::vector<UpdateTile> tiles_;
  std::vector<Store> wholes_;  // by matrix; empty for those of other owners
};

}  // namespace

void update_matrices(const PassContext& context, Program& program, TileUpdater& updater) {
  const std::vector<Wave> waves = plan_waves(context.compiler, context.state);
  std::map<int, Groups> others;
  std::vector<WaveUpdate> updates;
  updates.reserve(waves.size());
  for (const Wave& wave : waves) updates.emplace_back(context, program, wave, others);

  const bool overlaps =
      updater.runs_aside() || std::ranges::any_of(updates, &WaveUpdate::is_shared);
  const std::int64_t count = std::ssize(updates), lag = overlaps ? 1 : 0;
  for (std::int64_t turn = 0; turn < count + 2 * lag; ++turn) {
    if (turn < count) updates[turn].begin(updater);
    if (turn >= lag && turn - lag < count) updates[turn - lag].transform();
    if (turn >= 2 * lag) updates[turn - 2 * lag].finish(updater);
  }
}

}  // namespace sennit::passes
