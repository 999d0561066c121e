#pragma once

#include <cstdint>
#include <vector>

#include "planner/prediction.h"

// Closed forms, which err on the hopeful side. They only choose the layouts that are compiled.
namespace sennit::planner {

/// Where state and activations lie.
struct Residency {
  int zero = 0, shards = 1;
  Offload optimizer = Offload::none, parameters = Offload::none, activations = Offload::none;
  double device_share = 0;
};

/// Of the parameters that one rank computes with.
struct ElementCounts {
  std::int64_t learning = 0, frozen = 0;

  std::int64_t all() const { return learning + frozen; }
};

/// What the blocks of a model cost under one split of each layer, micro-batch and recomputation.
class BlockCosts {
 public:
  BlockCosts(const Job& job, const Cluster& cluster, const Layout& layout);

 private:
  friend class Estimate;

  struct Block {
    std::array<std::int64_t, 3> nanoseconds{};  ///< by phase
    std::array<std::int64_t, 3> kept_bytes{};   ///< what each phase adds to the activations
    PerView<ElementCounts> elements;
  };
  std::vector<Block> blocks_;
  double slowdown_ = 1;  ///< of all the blocks together, over slow links
};

/// Of a layout under any residency.
class Estimate {
 public:
  Estimate(const Job& job, const Cluster& cluster, const Layout& layout, const BlockCosts& costs);

  TierBytes bytes(const Residency& residency) const;

  struct Seconds {
    double least = 0;    ///< if every transfer is hidden that can be
    double traffic = 0;  ///< of the busiest link
    double slow = 0;     ///< as `least`, over slow links
  };
  Seconds seconds(const Residency& residency) const;

 private:
  struct Rank {
    PerView<ElementCounts> elements;
    std::int64_t activations = 0;
    std::int64_t produced = 0;  ///< the activations of a whole step
  };

  /// The mesh and the state's slots that the residency gives.
  Mesh mesh_of(const Residency& residency) const;
  std::vector<StateSlot> slots_of(const Residency& residency, MeshView view,
                                  const UpdateRule* rule) const;
  /// What the parameters of one view add to a step.
  struct Costs {
    double collectives = 0, offload = 0, update = 0;
  };
  Costs costs_of(const Residency& residency, MeshView view) const;
  double fetch_seconds(Offload from, double bytes) const;
  int gathers_of(const Residency& residency) const;
  int visits_of(const Residency& residency) const;

  const Layout& layout_;
  const UpdateRule* rule_;  ///< of the parameters that learn
  bool has_experts_;
  Prices prices_;
  double slowdown_;
  double pipeline_seconds_ = 0;
  Rank heaviest_, fullest_;  ///< the ranks with the most parameters and the most activations
  double stage_share_ = 0;   ///< of a rank's parameters, those that a window holds at the least
  int visits_ = 1;           ///< how often a step comes back to a stage that has left the window
  int block_visits_ = 1;     ///< the same, where the window holds two blocks
  double idle_share_ = 0;    ///< of the activations, those that wait long enough to be offloaded
};

}  // namespace sennit::planner
