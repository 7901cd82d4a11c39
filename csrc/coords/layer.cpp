#include "coords/layer.h"

#include <string>

namespace se {
namespace {

constexpr int64_t kMaxReach = int64_t{1} << 32;

std::string text(const Stride& stride) {
  std::string result = "(";
  for (const int64_t step : stride)
    result += (result.size() > 1 ? ", " : "") + std::to_string(step);
  return result + (stride.size() == 1 ? ",)" : ")");
}

Stride output_stride(const Stride& input, const Layer& layer) {
  require(layer.stride.size() == input.size(), "a ", layer.stride.size(), "D layer got a ",
          input.size(), "D tensor; pass ndim=", input.size());
  check_stride(layer.stride);
  Stride output = input;
  for (size_t axis = 0; axis < input.size(); ++axis) {
    if (layer.transposed && input[axis] % layer.stride[axis]) {
      fail("a transposed layer of stride ", text(layer.stride),
           " cannot refine a tensor of stride ", text(input),
           "; coordinates are in units of the finest grid, so give the input a larger stride");
    }
    output[axis] =
        layer.transposed ? input[axis] / layer.stride[axis] : input[axis] * layer.stride[axis];
  }
  check_stride(output);
  return output;
}

// In units of the finest grid.
Offsets scaled(Offsets offsets, const Stride& stride, int sign) {
  for (size_t i = 0; i < offsets.size(); ++i) {
    const int64_t step = stride[i % stride.size()], most = kMaxReach / step;
    require(offsets[i] >= -most && offsets[i] <= most, "kernel offsets of ", offsets[i], " times ",
            step, " exceed the int32 range of coordinates");
    offsets[i] *= sign * step;
  }
  return offsets;
}

// The extent of the dense layer's output.
std::optional<Bounds> window_bounds(const CoordinateSet& input, const Layer& layer,
                                    const Stride& stride) {
  require(layer.slack.size() == stride.size(), "a window needs one slack for each axis");
  std::optional<Bounds> bounds = input.bounds;
  for (size_t axis = 0; bounds && axis < stride.size(); ++axis) {
    int64_t &low = bounds->first[axis], &high = bounds->second[axis];
    const int64_t before = input.stride[axis], after = stride[axis], slack = layer.slack[axis];
    require(slack >= -kMaxReach && slack <= kMaxReach, "the window is beyond the int32 range");
    int64_t last = high - before - slack * after;
    if (!layer.transposed) {
      low = round_up(low, after);
      last = round_down(high - before + slack * before, after);
    }
    high = greater(low, last + after);
  }
  return bounds;
}

Key ancestor_at(const Key& input, const Stride& stride) {
  for (std::optional<Key> key = input; key; key = key->parent()) {
    if (divides((*key)->stride, stride)) return key->floor(stride);
  }
  fail("the input of stride ", text(input->stride), " does not come from sites of stride ",
       text(stride),
       ", so a transposed layer has none to return to; pass the sites, or use sites='generative'");
}

}  // namespace

Key output_sites(const Key& input, const Layer& layer) {
  const Stride stride = output_stride(input->stride, layer);
  if (layer.rule == SiteRule::kStrided) return input.floor(stride);
  if (layer.rule == SiteRule::kParent) return ancestor_at(input, stride);
  std::optional<Bounds> bounds;
  if (layer.rule == SiteRule::kWindow) bounds = window_bounds(*input.pointer(), layer, stride);
  if (layer.rule == SiteRule::kGenerative) bounds = covering(input->bounds, stride);
  // An output reads the input at output + offset; a transposed layer writes to input + offset.
  return input.expand(layer.transposed ? scaled(layer.offsets, stride, 1)
                                       : scaled(layer.offsets, input->stride, -1),
                      stride, bounds);
}

std::shared_ptr<KernelMap> layer_map(const Key& fine, const Key& coarse, const Offsets& offsets) {
  return fine->manager->kernel_map(fine, coarse, scaled(offsets, fine->stride, 1));
}

}  // namespace se
