#include "bindings/casters.h"
#include "coords/curves.h"
#include "coords/validate.h"
#include "kernels/normalize.h"
#include "kernels/reduce.h"
#include "kernels/statistics.h"

#ifndef __CUDACC__
#include "kernels/cpu/gemm.h"
#include "kernels/cpu/instruction_set.h"
#endif

namespace se {

void bind_features(py::module_& module) {
  def_kernel(module, "validate_indices", validate_indices);
  def_kernel(module, "validate_order", validate_order);
  def_kernel(module, "validate_pairs", validate_pairs);
  def_kernel(module, "encode_curve", encode_curve);
  def_kernel(module, "decode_curve", decode_curve);
  def_kernel(module, "group_pairs", group_pairs);
  def_kernel(module, "gather_sum", gather_sum);
  def_kernel(module, "gather_max", gather_max);
  def_kernel(module, "pair_dot", pair_dot);
  def_kernel(module, "moments", moments);
  def_kernel(module, "normalize", normalize);
  def_kernel(module, "gradient_sums", gradient_sums);
  def_kernel(module, "normalize_backward", normalize_backward);
  def_kernel(module, "standardize", standardize);
  def_kernel(module, "standardize_backward", standardize_backward);
#ifndef __CUDACC__
  py::class_<KeptWeights, std::shared_ptr<KeptWeights>>(module, "KeptWeights").def(py::init<>());
  def_kernel(module, "gather_gemm", gather_gemm);
  def_kernel(module, "quantized_gemm", quantized_gemm);
  def_kernel(module, "weight_gradient", weight_gradient);
  def_kernel(module, "multiply_add", multiply_add);
  module.def("instruction_sets", &instruction_sets);
  module.def("use_instruction_set", &use_instruction_set);
  module.def("instruction_set", [] { return instruction_set().name; });
#endif
}

}  // namespace se
