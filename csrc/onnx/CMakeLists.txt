# The operator library for ONNX Runtime. It needs that runtime's headers, and links nothing of it.
cmake_minimum_required(VERSION 3.18)
project(sparseengine_onnx LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_c_api.h REQUIRED
  PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_package(Threads REQUIRED)

get_filename_component(CSRC "${CMAKE_CURRENT_SOURCE_DIR}" DIRECTORY)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS
  "${CSRC}/onnx/*.cpp" "${CSRC}/runtime/*.cpp" "${CSRC}/coords/*.cpp" "${CSRC}/kernels/*.cpp")
list(FILTER sources EXCLUDE REGEX "/CMakeFiles/|/coords/(curves|layer|manager|tiles|validate).cpp")
add_library(sparseengine_onnx SHARED ${sources}
  "${CSRC}/detection/nms.cpp" "${CSRC}/detection/voxelize.cpp")
target_include_directories(sparseengine_onnx PRIVATE "${CSRC}")
target_include_directories(sparseengine_onnx SYSTEM PRIVATE "${ONNXRUNTIME_INCLUDE_DIR}")
target_link_libraries(sparseengine_onnx PRIVATE Threads::Threads)
set_target_properties(sparseengine_onnx PROPERTIES CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)

# As in setup.py, so that the results equal those of the Python module.
set(SIMD "${CSRC}/kernels/cpu/simd")
target_compile_options(sparseengine_onnx PRIVATE -fno-math-errno -fno-trapping-math -ffp-contract=off)
set_property(SOURCE "${SIMD}/portable.cpp" "${SIMD}/avx2.cpp" "${SIMD}/avx512.cpp"
  PROPERTY COMPILE_OPTIONS -ffp-contract=fast)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set_property(SOURCE "${SIMD}/avx2.cpp" APPEND
    PROPERTY COMPILE_OPTIONS -mavx2 -mfma -mf16c -mbmi -mtune=haswell)
  set_property(SOURCE "${SIMD}/avx512.cpp" APPEND
    PROPERTY COMPILE_OPTIONS -mavx512f -mavx512vl -mavx512dq -mavx512bw -mfma -mbmi)
endif()

install(TARGETS sparseengine_onnx)
