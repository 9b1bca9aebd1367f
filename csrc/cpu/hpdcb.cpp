// HPDCB: all seven convolutions from one tile in cache, at 13.5 C^2 products a pixel instead of 27 C^2.
// Training stores one byte per output, the last ReLUs' bits; the backward pass recomputes the 1x3 results.
#include "cpu/square.h"

namespace pyfuse::PYFUSE_ISA {
namespace {

constexpr int kHalo = Hpdcb::kBranches;

struct Filters {
  Square square;
  std::vector<Filter<1>> rows, columns;

  Filters(Scratch& scratch, const Hpdcb::In& in, bool for_backward) : square(scratch, in.square, for_backward) {
    for (const auto& branch : in.branch) {
      rows.emplace_back(scratch, branch.row, for_backward);
      columns.emplace_back(scratch, branch.column, for_backward);
    }
  }

  Filters with_panels(Scratch& scratch) && {
    square = square.with_panels(scratch);
    return std::move(*this);
  }

  void fill_middle(Sites& sites, const Patch& patch, int dilation, const Vec* x, Vec* middle) const {
    rows[dilation - 1].forward(sites.rows(patch.height, patch.width, dilation), x,
                               [middle](int at, Vec value) { middle[at] = relu(value); });
  }
};

// Sites overhang a ragged patch, and what they read there must be as tame as the rest.
void load_input(const Tiling& tiling, const Array& x, const Patch& patch, Vec* tile) {
  const auto padded = [](int side) { return std::max(round_up(side, 8), round_up(side, 12)); };
  tiling.load_padded(x, {}, patch, padded(patch.height), padded(patch.width), tile);
}

// Copies the patch's ReLU bits between a tile and their map.
template <bool ToMap>
void copy_active(const Tiling& tiling, const Array& map, const Patch& patch, Bytes* tile) {
  const int channels = map.channels();
  tiling.for_each_row(patch, channels, [&](const Run& run, int block, int at) {
    const int lanes = channels - block * kLanes;
    uint8_t* pixel = map.at<uint8_t>(run.image, block * kLanes, run.y, run.x);
    for (Bytes *bits = tile + at, *end = bits + run.count; bits != end; ++bits, pixel += channels) {
      void *to = ToMap ? static_cast<void*>(pixel) : bits, *from = ToMap ? static_cast<void*>(bits) : pixel;
      lanes >= kLanes ? std::memcpy(to, from, kLanes) : std::memcpy(to, from, lanes);
    }
  });
}

template <bool Training>
void run_forward(const Hpdcb::In& in, const Hpdcb::Out& out, const Pool::Out& poolings, const Context& context) {
  struct Worker {
    Filters filters;
    Sites sites;
    Vec *x, *middle, *y;
    Bytes* active;
  };
  Scratch scratch;
  const int in_blocks = blocks_of(in.x.channels()), out_blocks = blocks_of(out.y.channels());
  const Tiling tiling(in.x, kHalo, in_blocks + 2 * out_blocks, context.threads);
  const int size = out_blocks * tiling.plane;
  const int channels = std::max(in.x.channels(), out.y.channels());
  const auto new_filters = weights_maker(channels, [&] { return Filters(scratch, in, false); });
  const auto pooler = poolings.mean ? std::make_optional<Pooler>(scratch, poolings, tiling.grid) : std::nullopt;
  auto workers = scratch.per_thread(context.threads, [&] {
    return Worker{new_filters().with_panels(scratch),
                  {scratch, tiling, channels},
                  scratch.take(in_blocks * tiling.plane),
                  scratch.take(size),
                  scratch.take(size),
                  scratch.take<Bytes>(Training ? size : 0)};
  });
  for_each_patch(context.threads, tiling.grid, [&](const Patch& patch, const Patch& next, int thread) {
    Worker& worker = workers[thread];
    const Filters& filters = worker.filters;
    Vec* y = worker.y;
    Bytes* active = worker.active;

    load_input(tiling, in.x, patch, worker.x);
    filters.square.forward(tiling, patch, worker.sites, worker.x, [=](int at, Vec value) {
      y[at] = relu(value);
      if constexpr (Training) active[at] = narrow(value <= 0.f ? Ints{} : Ints{} + 1);
    });
    for (int dilation = 1; dilation <= Hpdcb::kBranches; ++dilation) {
      const Ints bit = Ints{} + (1 << dilation);
      if (dilation == Hpdcb::kBranches)
        worker.sites.ahead.start({{out.y, worth_streaming(out.y) ? Patch{} : patch, 0}, {in.x, next, kHalo}});
      filters.fill_middle(worker.sites, patch, dilation, worker.x, worker.middle);
      filters.columns[dilation - 1].forward(worker.sites.columns(patch.height, patch.width, dilation), worker.middle,
                                            [=](int at, Vec value) {
                                              y[at] += relu(value);
                                              if constexpr (Training) active[at] |= narrow(value <= 0.f ? Ints{} : bit);
                                            });
    }
    if constexpr (Training) copy_active<true>(tiling, out.active, patch, active);
    pooler ? tiling.store_pooled(out.y, patch, y, *pooler) : tiling.store_patch(out.y, patch, y);
  });
  if (pooler) pooler->finish();
}

}  // namespace

void forward(const Hpdcb::In& in, const Hpdcb::Out& out, const Context& context) {
  out.active ? run_forward<true>(in, out, {}, context) : run_forward<false>(in, out, {}, context);
}

void forward(const Hpdcb::In& in, const Pooled<Hpdcb>::Out& out, const Context& context) {
  run_forward<false>(in, {out.y, {}}, out.poolings, context);
}

void backward(const Hpdcb::In& in, const Hpdcb::Out& out, const Hpdcb::Out& grad_out, const Hpdcb::In& grad_in,
              const Context& context) {
  struct Worker {
    Filters filters;
    Sites sites;
    Vec *x, *grad_x, *middle, *grad_middle, *grad_y;
    Bytes* active;
    FilterSums square, rows[Hpdcb::kBranches], columns[Hpdcb::kBranches];
  };
  Scratch scratch;
  const int in_channels = in.x.channels(), out_channels = grad_out.y.channels();
  const Tiling tiling(in.x, kHalo, 2 * blocks_of(in_channels) + 3 * blocks_of(out_channels), context.threads);
  const int in_size = blocks_of(in_channels) * tiling.plane, size = blocks_of(out_channels) * tiling.plane;
  const int channels = std::max(in_channels, out_channels);
  const auto new_filters = weights_maker(channels, [&] { return Filters(scratch, in, true); });
  auto workers = scratch.per_thread(context.threads, [&] {
    Worker worker{new_filters().with_panels(scratch),
                  {scratch, tiling, channels},
                  scratch.take(in_size),
                  scratch.take(in_size),
                  scratch.take(size),
                  scratch.zeros(size),
                  scratch.take(size),
                  scratch.take<Bytes>(size),
                  {},
                  {},
                  {}};
    const Filters& filters = worker.filters;
    worker.square = filters.square.new_sums(scratch, grad_in.square);
    for (int i = 0; i < Hpdcb::kBranches; ++i) {
      worker.rows[i] = filters.rows[i].new_sums(scratch, grad_in.branch[i].row);
      worker.columns[i] = filters.columns[i].new_sums(scratch, grad_in.branch[i].column);
    }
    return worker;
  });
  tiling.sum_tiles_into(grad_in.x, context.threads, [&](const Patch& patch, const Patch& next, int thread) {
    Worker& worker = workers[thread];
    const Filters& filters = worker.filters;
    Vec* grad_x = grad_in.x ? worker.grad_x : nullptr;
    load_input(tiling, in.x, patch, worker.x);
    tiling.clear(worker.grad_x, in_channels);
    tiling.clear(worker.active, out_channels);  // which also silences whatever grad_y holds outside the patch
    copy_active<false>(tiling, out.active, patch, worker.active);
    tiling.for_each_row(patch, out_channels, [&](const Run& run, int block, int at) {
      load_run(grad_out.y, run, block, worker.grad_y + at);
    });
    const auto grad_of_branch = [&](int bit) {
      return [grad = worker.grad_y, active = worker.active, mask = 1 << bit](int at) {
        const Vec value = grad[at];
        return (widen(active[at]) & mask) != 0 ? value : Vec{};
      };
    };
    const auto take_grad_middle = [grad = worker.grad_middle, middle = worker.middle](int at) {
      const Vec value = std::exchange(grad[at], Vec{});  // left clear for the next branch
      return middle[at] <= 0.f ? Vec{} : value;
    };
    Sites& sites = worker.sites;
    filters.square.backward(tiling, patch, sites, worker.x, grad_of_branch(0), worker.square, grad_x);
    for (int i = 0, dilation = 1; i < Hpdcb::kBranches; ++i, ++dilation) {
      if (dilation == Hpdcb::kBranches)
        sites.ahead.start({{grad_in.x, patch, kHalo}, {in.x, next, kHalo}, {grad_out.y, next, 0}});
      filters.fill_middle(sites, patch, dilation, worker.x, worker.middle);
      filters.columns[i].backward(sites.columns(patch.height, patch.width, dilation), worker.middle,
                                  grad_of_branch(dilation), worker.columns[i], worker.grad_middle);
      filters.rows[i].backward(sites.rows(patch.height, patch.width, dilation), worker.x, take_grad_middle,
                               worker.rows[i], grad_x);
    }
    return grad_x;
  });
  const Worker& all = workers[0];
  for (int thread = 1; thread < context.threads; ++thread) {
    all.square.include(workers[thread].square);
    for (int i = 0; i < Hpdcb::kBranches; ++i)
      all.rows[i].include(workers[thread].rows[i]), all.columns[i].include(workers[thread].columns[i]);
  }
  const Filters& filters = all.filters;
  filters.square.store_gradients(all.square, grad_in.square);
  for (int i = 0; i < Hpdcb::kBranches; ++i) {
    filters.rows[i].store_gradients(all.rows[i], grad_in.branch[i].row);
    filters.columns[i].store_gradients(all.columns[i], grad_in.branch[i].column);
  }
}

}  // namespace pyfuse::PYFUSE_ISA
