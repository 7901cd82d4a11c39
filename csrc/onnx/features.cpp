// Operators on float32 features: the three primitives.
#include <string>

#include "kernels/cpu/gemm.h"
#include "kernels/normalize.h"
#include "kernels/reduce.h"
#include "kernels/statistics.h"
#include "onnx/operator.h"

namespace se::onnx {
namespace {

StridedTensor with_steps(const Tensor& tensor) {
  StridedTensor strided{tensor};
  for (int64_t axis = tensor.axes - 1, step = 1; axis >= 0; step *= tensor.shape[axis--]) {
    strided.steps[axis] = step;
  }
  return strided;
}

// Pairs grouped by their targets. Both are absent if `targets` is.
std::tuple<Buffer<int64_t>, Buffer<int32_t>> grouped(Call& call, const Tensor& targets,
                                                     int64_t rows) {
  if (!targets) return {};
  return group_pairs(call.ex, targets, rows);
}

Kernel gemm(const Attributes& attributes) {
  const double eps = attributes.real("eps");
  std::optional<double> slope;
  if (attributes.integer("activate")) slope = attributes.real("negative_slope");
  return [=](Call& call) {
    const Tensor features = call.input(0), weight = call.input(1);
    const int64_t rows = call.input(6).size(0);
    const Tensor out = call.output<float>(0, {rows, weight.size(2) * weight.size(3)});
    gather_gemm(call.ex, features, with_steps(weight), call.input(2), call.input(3), call.input(4),
                call.order(5, features.size(0)), call.order(6, rows), call.input(7), call.input(8),
                eps, call.input(9), slope, out);
  };
}

Kernel reduce(const Attributes& attributes) {
  const std::string how = attributes.text("reduce");
  const bool is_extreme = how == "max" || how == "min";
  require(is_extreme || how == "sum" || how == "mean", "reduce must be sum, mean, max or min");
  return [=](Call& call) {
    const Tensor features = call.input(0);
    const int64_t rows = call.count(1, "rows"), channels = features.size(1);
    const Tensor sources = call.indices(2, "sources", -1, features.size(0));
    const Tensor targets = call.indices(3, "targets", -1, rows);
    const int64_t pairs = targets ? targets.size(0) : rows;
    require(sources || features.size(0) == pairs, "got ", features.size(0),
            " rows of features for ", pairs, " pairs");
    const auto [starts, members] = grouped(call, targets, rows);
    const Tensor out = call.output<float>(0, {rows, channels});
    const int64_t longest = targets ? kMaxRows : 1;
    if (!is_extreme) {
      return gather_sum(call.ex, features, sources, view(starts), view(members), pairs, longest,
                        call.input(4), {}, how == "mean", out);
    }
    const Buffer<int32_t> winners = call.ex.scratch<int32_t>(rows * channels);
    gather_max(call.ex, features, sources, view(starts), view(members), pairs, longest, out,
               Tensor::view(winners.data, kHost, {rows, channels}), how == "min");
  };
}

Kernel measure(const Attributes&) {
  return [](Call& call) {
    const Tensor x = call.input(0);
    const int64_t segments = call.count(1, "segments");
    const Tensor items = call.indices(2, "items", 0, segments);
    require(items ? items.size(0) == x.size(0) : segments == 1,
            "items must list each row's segment");
    const auto [starts, members] = grouped(call, items, segments);
    moments(call.ex, x, view(starts), view(members),
            call.output<double>(0, {2, segments, x.size(1)}));
  };
}

Kernel scale(const Attributes& attributes) {
  return [relu = attributes.integer("relu") != 0](Call& call) {
    const Tensor x = call.input(0), mean = call.input(1);
    normalize(call.ex, x, call.indices(5, "items", 0, mean.size(0)), mean, call.input(2),
              call.input(3), call.input(4), relu, call.output<float>(0, {x.size(0), x.size(1)}));
  };
}

}  // namespace

std::vector<Definition> feature_operators() {
  const Port floats = optional(kFloats), ints = optional(kInts), doubles = optional(kDoubles);
  return {{"GatherGemm",
           {kFloats, kFloats, kInts, kInts, kLongs, kInts, kInts, floats, doubles, floats},
           {kFloats},
           gemm},
          {"GatherReduce", {kFloats, kLongs, ints, ints, floats}, {kFloats}, reduce},
          {"Moments", {kFloats, kLongs, ints}, {kDoubles}, measure},
          {"Normalize", {kFloats, kDoubles, kDoubles, kDoubles, floats, ints}, {kFloats}, scale}};
}

}  // namespace se::onnx
