// The rules by which a convolution or pooling layer chooses its output sites.
#pragma once

#include "coords/manager.h"

namespace se {

enum class SiteRule {
  kStrided,     // The input sites, floored to the output stride.
  kParent,      // For a transposed layer: the finer sites that the input came from.
  kWindow,      // Every site whose kernel touches an input, within the dense layer's output shape.
  kGenerative,  // Every site whose kernel touches an input, within the input's bounds.
  kUnbounded,   // Every site whose kernel touches an input.
};

struct Layer {
  Offsets offsets;  // In cells of the finer side, with dilation and padding applied.
  Stride stride;
  // For kWindow, per axis: twice the padding, less the kernel's extent and the output padding.
  std::vector<int64_t> slack;
  SiteRule rule;
  bool transposed;
};

Key output_sites(const Key& input, const Layer& layer);

// The map from the finer set to the coarser one. A transposed layer reads it backwards, and so
// shares it with the layer that it undoes.
std::shared_ptr<KernelMap> layer_map(const Key& fine, const Key& coarse, const Offsets& offsets);

}  // namespace se
