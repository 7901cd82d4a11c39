#include "bindings/casters.h"
#include "detection/field_kernels.h"
#include "detection/kernels.h"

namespace se {

void bind_detection(py::module_& parent) {
  def_kernel(parent, "list_neighbours", &detection::list_neighbours);
  def_kernel(parent, "sample_furthest", &detection::sample_furthest);
  def_kernel(parent, "components_of_edges", &detection::components_of_edges);
  def_kernel(parent, "components_of_points", &detection::components_of_points);
  py::module_ module = parent.def_submodule("detection");
  def_kernel(module, "box_overlap", &detection::box_overlap);
  def_kernel(module, "box_overlap_backward", &detection::box_overlap_backward);
  def_kernel(module, "nms", &detection::nms);
#ifndef __CUDACC__
  def_kernel(module, "soft_nms", &detection::soft_nms);
#endif
  def_kernel(module, "roi_align", &detection::roi_align);
  def_kernel(module, "roi_align_backward", &detection::roi_align_backward);
  def_kernel(module, "carafe", &detection::carafe);
  def_kernel(module, "carafe_backward", &detection::carafe_backward);
  def_kernel(module, "sample_depthwise", &detection::sample_depthwise);
  def_kernel(module, "sample_depthwise_backward", &detection::sample_depthwise_backward);
  def_kernel(module, "locate_points", &detection::locate_points);
  def_kernel(module, "find_voxels", &detection::find_voxels);
  def_kernel(module, "fill_voxels", &detection::fill_voxels);
  def_kernel(module, "group_coors", &detection::group_coors);
  def_kernel(module, "points_in_boxes", &detection::points_in_boxes);
  def_kernel(module, "roiaware_pool", &detection::roiaware_pool);
  def_kernel(module, "roiaware_pool_backward", &detection::roiaware_pool_backward);
  def_kernel(module, "furthest_point_sample", &detection::furthest_point_sample);
  def_kernel(module, "nearest_points", &detection::nearest_points);
  def_kernel(module, "ball_query", &detection::ball_query);
  def_kernel(module, "gather_points", &detection::gather_points);
  def_kernel(module, "gather_points_backward", &detection::gather_points_backward);
}

}  // namespace se
