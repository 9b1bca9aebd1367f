// Batch norm and a ReLU. Each direction is one pass for sums and one that writes, so memory bandwidth is the limit.
#include <numeric>

#include "cpu/features.h"
#include "cpu/scratch.h"

namespace pyfuse::PYFUSE_ISA {
namespace {

// Two sums for each patch and block, which are added in order and in double precision.
struct Sums {
  Vec first, second;
};

// Both directions go through this, so that they agree on which side of the ReLU a value lies.
struct Affine {
  Vec mean, inverse_deviation, scale, bias;

  PYFUSE_INLINE Vec operator()(Vec x) const { return (x - mean) * scale + bias; }
};

const Affine* affines(Scratch& scratch, const BatchNorm::In& in, const BatchNorm::Out& out, float eps) {
  const int blocks = blocks_of(in.x.channels());
  Affine* all = scratch.take<Affine>(blocks);
  for (int block = 0; block < blocks; ++block) {
    const Vec inverse = 1.f / square_root(load_block(out.variance, block) + eps);
    all[block] = {load_block(out.mean, block), inverse, inverse * load_block(in.norm.weight, block),
                  load_block(in.norm.bias, block)};
  }
  return all;
}

// Squares are taken about a mean of nearby values and then moved, since x^2 - mean^2 would cancel.
void store_moments(Scratch& scratch, const Array& map, const BatchNorm::Out& out, const Grid& grid, int threads) {
  const int blocks = blocks_of(map.channels());
  Sums* sums = scratch.zeros<Sums>(grid.count() * blocks);
  Vec* centres = scratch.take(grid.count() * blocks);
  for_each_block(map, grid, threads, [&](const Run& run, int block, Index item) {
    Vec spare[kRun], sum{}, squares{}, &centre = centres[item * blocks + block];
    const Vec* x = view_run(map, run, block, spare);
    if (run.x == 0 && run.y % grid.patch_height == 0)
      centre = std::accumulate(x, x + run.count, Vec{}) / float(run.count);
    for (int i = 0; i < run.count; ++i) sum += x[i] - centre, squares += (x[i] - centre) * (x[i] - centre);
    sums[item * blocks + block].first += sum, sums[item * blocks + block].second += squares;
  });
  for (int c = 0; c < map.channels(); ++c) {
    const double origin = centres[c / kLanes][c % kLanes], count = double(map.batch() * map.pixels());
    double sum = 0, squares = 0;
    for (Index item = 0, at = c / kLanes; item < grid.count(); ++item, at += blocks) {
      const double shift = centres[at][c % kLanes] - origin, part = sums[at].first[c % kLanes];
      const double pixels =
          double(std::min<Index>(grid.patch_height, grid.height - item % grid.rows() * grid.patch_height) * grid.width);
      sum += part + pixels * shift, squares += sums[at].second[c % kLanes] + shift * (2 * part + pixels * shift);
    }
    *out.mean.at(c) = float(origin + sum / count);
    *out.variance.at(c) = float(relu(squares / count - sum / count * (sum / count)));
  }
}

}  // namespace

void forward(const BatchNorm::In& in, const BatchNorm::Out& out, const Context& context) {
  Scratch scratch;
  const Grid grid = bands(in.x.batch(), in.x);
  store_moments(scratch, in.x, out, grid, context.threads);
  const Affine* all = affines(scratch, in, out, in.eps);
  const bool rectified = in.relu;
  for_each_block(in.x, grid, context.threads, [&](const Run& run, int block, Index) {
    Vec spare[kRun];
    store_run(out.y, run, block, [x = view_run(in.x, run, block, spare), affine = all[block], rectified](int i) {
      return rectified ? relu(affine(x[i])) : affine(x[i]);
    });
  });
}

void backward(const BatchNorm::In& in, const BatchNorm::Out& out, const BatchNorm::Out& grad_out,
              const BatchNorm::In& grad_in, const Context& context) {
  Scratch scratch;
  const int blocks = blocks_of(in.x.channels());
  const Grid grid = bands(in.x.batch(), in.x);
  const Affine* all = affines(scratch, in, out, in.eps);
  const auto passed = [rectified = in.relu](const Affine& affine, Vec x, Vec grad) {
    return rectified ? (affine(x) <= 0.f ? Vec{} : grad) : grad;
  };
  Sums *sums = scratch.zeros<Sums>(grid.count() * blocks), *totals = scratch.zeros<Sums>(blocks);
  Vec* residuals = scratch.zeros(grid.count() * blocks);  // what rounding the mean left over
  for_each_block(in.x, grid, context.threads, [&](const Run& run, int block, Index item) {
    Vec spare_x[kRun], spare_grad[kRun], sum{}, product{}, residual{};
    const Vec *x = view_run(in.x, run, block, spare_x), *grad = view_run(grad_out.y, run, block, spare_grad);
    const Affine affine = all[block];
    for (int i = 0; i < run.count; ++i) {
      const Vec g = passed(affine, x[i], grad[i]);
      sum += g, product += g * (x[i] - affine.mean), residual += x[i] - affine.mean;
    }
    sums[item * blocks + block].first += sum, sums[item * blocks + block].second += product;
    residuals[item * blocks + block] += residual;
  });
  for (int c = 0; c < in.x.channels(); ++c) {
    const int block = c / kLanes, lane = c % kLanes;
    const double inverse = all[block].inverse_deviation[lane], scale = all[block].scale[lane],
                 count = double(in.x.batch() * in.x.pixels());
    double sum = 0, product = 0, residual = 0;
    for (Index at = block; at < grid.count() * blocks; at += blocks)
      sum += sums[at].first[lane], product += sums[at].second[lane], residual += residuals[at][lane];
    product -= residual * (sum / count);
    if (grad_in.norm.bias) *grad_in.norm.bias.at(c) = float(sum);
    if (grad_in.norm.weight) *grad_in.norm.weight.at(c) = float(product * inverse);
    // What reaches each input through the mean, and through the variance for each unit that it lies from the mean.
    totals[block].first[lane] = float((*grad_out.mean.at(c) - scale * sum) / count);
    totals[block].second[lane] = float((2 * *grad_out.variance.at(c) - scale * inverse * inverse * product) / count);
  }
  if (!grad_in.x) return;
  for_each_block(in.x, grid, context.threads, [&](const Run& run, int block, Index) {
    Vec spare_x[kRun], spare_grad[kRun];
    const Vec *x = view_run(in.x, run, block, spare_x), *grad = view_run(grad_out.y, run, block, spare_grad);
    store_run(grad_in.x, run, block, [&, affine = all[block], through = totals[block]](int i) {
      return passed(affine, x[i], grad[i]) * affine.scale + (through.first + through.second * (x[i] - affine.mean));
    });
  });
}

}  // namespace pyfuse::PYFUSE_ISA
