#include "bindings/casters.h"
#include "coords/manager.h"

namespace se {
namespace {

// Like dict.setdefault: of two threads that wrap one new object, the first decides.
py::object attach(std::shared_ptr<void>& slot, py::object value) {
  if (!slot && !value.is_none()) slot = keep(std::move(value));
  return kept(slot);
}

py::tuple box_of(const Sites& sites) {
  const auto values = [&](const Site& site) {
    return std::vector<int64_t>(site.at, site.at + sites.columns);
  };
  return py::make_tuple(values(sites.box.low), values(sites.box.high));
}

}  // namespace

// module_local: the CPU module and the CUDA module each have classes of these names.
void bind_coords(py::module_& module) {
  py::class_<Key>(module, "Key", py::module_local())
      .def("attach",
           [](const Key& key, py::object value) { return attach(key->attachment, value); })
      .def("coordinates", [](const Key& key) { return key->sites.coordinates; })
      .def("order", [](const Key& key) { return key->sites.order; })
      .def("box", [](const Key& key) { return box_of(key->sites); })
      .def("parent", &Key::parent)
      .def("floor", &Key::floor)
      .def("expand", &Key::expand)
      .def("select", &Key::select)
      .def("locate", &Key::locate);

  py::class_<KernelMap, std::shared_ptr<KernelMap>>(module, "KernelMap", py::module_local())
      .def("attach", [](KernelMap& map, py::object value) { return attach(map.attachment, value); })
      .def("is_symmetric", [](const KernelMap& map) { return map.symmetric; })
      .def("pairs", &KernelMap::pairs)
      .def("table", &KernelMap::table);

  py::class_<Manager, std::shared_ptr<Manager>>(module, "Manager", py::module_local())
      .def(py::init<>())
      .def("insert", &Manager::insert)
      .def("kernel_map", &Manager::kernel_map)
      .def("set_count", &Manager::set_count)
      .def("map_count", &Manager::map_count);
}

}  // namespace se
