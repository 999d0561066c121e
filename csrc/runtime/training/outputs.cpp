#include "runtime/training/outputs.h"

#include <algorithm>

#include "comm/alone.h"
#include "comm/exchange.h"
#include "core/zigzag.h"

namespace sennit {

std::vector<float> run_for_output(Engine& engine, Purpose purpose) {
  engine.run(purpose);
  std::vector<float> own;
  or_end_job(engine.world, [&] { own = engine.read_output(purpose); });
  if (engine.world.size() == 1) return own;

  const Layout& layout = engine.layout();
  const Mesh& mesh = layout.mesh;
  const Zigzag zigzag{mesh.size(MeshAxis::context), layout.seq_len};
  const std::int64_t rows = layout.sequences() * layout.own_length();
  const int holder = mesh.rank_at(0, MeshAxis::pipeline, layout.schedule.owners.back());
  std::vector<float> all;
  for (const int rank : mesh.group(holder, kTokenAxes)) {
    const std::vector<float> part = broadcast_value(engine.world, own, rank);
    const std::int64_t width = std::ssize(part) / rows;
    const std::int64_t first = mesh.index(rank, kDataAxes) * layout.sequences() * layout.seq_len;
    all.resize(part.size() * mesh.size(kTokenAxes));
    for (std::int64_t row = 0; row < rows; ++row) {
      const std::int64_t place = zigzag.logical_row(mesh.index(rank, MeshAxis::context), row);
      std::copy_n(&part[row * width], width, &all[(first + place) * width]);
    }
  }
  return all;
}

}  // namespace sennit
