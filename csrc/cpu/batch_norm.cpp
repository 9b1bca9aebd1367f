// Batch norm and a ReLU. Each direction is one pass for sums and one that writes, so memory bandwidth is the limit.
#include <numeric>

#include "common/norm_terms.h"
#include "cpu/features.h"
#include "cpu/scratch.h"

namespace pyfuse::PYFUSE_ISA {
namespace {

// Two sums for each patch and block, which are added in order and in double precision.
struct Sums {
  Vec first, second;
};

Vec inverse_deviation(const BatchNorm::In& in, const BatchNorm::Out& out, int block) {
  return 1.f / square_root(load_block(out.variance, block) + in.eps);
}

const Affine<Vec>* affines(Scratch& scratch, const BatchNorm::In& in, const BatchNorm::Out& out) {
  const int blocks = blocks_of(in.x.channels());
  Affine<Vec>* all = scratch.take<Affine<Vec>>(blocks);
  for (int block = 0; block < blocks; ++block) {
    all[block] = {load_block(out.mean, block), inverse_deviation(in, out, block) * load_block(in.norm.weight, block),
                  load_block(in.norm.bias, block)};
  }
  return all;
}

// Each patch's origin is the mean of its first few values.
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
    const int lane = c % kLanes;
    Moments total{centres[c / kLanes][lane], 0, 0, 0};
    for (Index item = 0, at = c / kLanes; item < grid.count(); ++item, at += blocks) {
      const Index rows = std::min<Index>(grid.patch_height, grid.height - item % grid.rows() * grid.patch_height);
      total.include({centres[at][lane], double(rows * grid.width), sums[at].first[lane], sums[at].second[lane]});
    }
    *out.mean.at(c) = total.mean(), *out.variance.at(c) = total.variance();
  }
}

}  // namespace

void forward(const BatchNorm::In& in, const BatchNorm::Out& out, const Context& context) {
  Scratch scratch;
  const Grid grid = bands(in.x.batch(), in.x);
  store_moments(scratch, in.x, out, grid, context.threads);
  const Affine<Vec>* all = affines(scratch, in, out);
  const bool rectified = in.relu;
  for_each_block(in.x, grid, context.threads, [&](const Run& run, int block, Index) {
    Vec spare[kRun];
    store_run(out.y, run, block, [x = view_run(in.x, run, block, spare), affine = all[block], rectified](int i) {
      return affine.output(x[i], rectified);
    });
  });
}

void backward(const BatchNorm::In& in, const BatchNorm::Out& out, const BatchNorm::Out& grad_out,
              const BatchNorm::In& grad_in, const Context& context) {
  Scratch scratch;
  const int blocks = blocks_of(in.x.channels());
  const Grid grid = bands(in.x.batch(), in.x);
  const Affine<Vec>* all = affines(scratch, in, out);
  const bool rectified = in.relu;
  Sums *sums = scratch.zeros<Sums>(grid.count() * blocks), *totals = scratch.zeros<Sums>(blocks);
  Vec* residuals = scratch.zeros(grid.count() * blocks);  // what rounding the mean left over
  for_each_block(in.x, grid, context.threads, [&](const Run& run, int block, Index item) {
    Vec spare_x[kRun], spare_grad[kRun], sum{}, product{}, residual{};
    const Vec *x = view_run(in.x, run, block, spare_x), *grad = view_run(grad_out.y, run, block, spare_grad);
    const Affine<Vec> affine = all[block];
    for (int i = 0; i < run.count; ++i) {
      const Vec g = affine.passed(x[i], grad[i], rectified);
      sum += g, product += g * (x[i] - affine.mean), residual += x[i] - affine.mean;
    }
    sums[item * blocks + block].first += sum, sums[item * blocks + block].second += product;
    residuals[item * blocks + block] += residual;
  });
  for (int c = 0; c < in.x.channels(); ++c) {
    const int block = c / kLanes, lane = c % kLanes;
    double sum = 0, product = 0, residual = 0;
    for (Index at = block; at < grid.count() * blocks; at += blocks)
      sum += sums[at].first[lane], product += sums[at].second[lane], residual += residuals[at][lane];
    const NormGradients grad = norm_gradients(sum, product, residual, double(in.x.batch() * in.x.pixels()),
                                              inverse_deviation(in, out, block)[lane], all[block].scale[lane]);
    if (grad_in.norm.bias) *grad_in.norm.bias.at(c) = grad.bias;
    if (grad_in.norm.weight) *grad_in.norm.weight.at(c) = grad.weight;
    totals[block].first[lane] = grad.through_mean, totals[block].second[lane] = grad.through_variance;
  }
  if (!grad_in.x) return;
  for_each_block(in.x, grid, context.threads, [&](const Run& run, int block, Index) {
    Vec spare_x[kRun], spare_grad[kRun];
    const Vec *x = view_run(in.x, run, block, spare_x), *grad = view_run(grad_out.y, run, block, spare_grad);
    store_run(grad_in.x, run, block, [&, rectified, affine = all[block], through = totals[block]](int i) {
      return affine.input_gradient(x[i], affine.passed(x[i], grad[i], rectified), through.first, through.second);
    });
  });
}

}  // namespace pyfuse::PYFUSE_ISA
