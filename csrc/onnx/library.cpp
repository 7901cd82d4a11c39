// Registers the operators with ONNX Runtime, and lends the kernels its threads.
#include "onnx/operator.h"

namespace se::onnx {
namespace {

// The first with KernelContext_ParallelFor. Whatever the headers' version, the library asks for no
// more, and so loads in ONNX Runtime 1.17 and later.
constexpr uint32_t kApiVersion = 17;
constexpr const char* kDomain = "sparseengine";

thread_local OrtKernelContext* running = nullptr;

// The runtime does not say how many threads it has. Where it has fewer than `threads`, the later
// calls of `work` find nothing left to do.
void run_on_pool(void (*work)(void*), void* job, unsigned threads, unsigned) {
  struct Share {
    void (*work)(void*);
    void* job;
  } share{work, job};
  const auto run = [](void* address, size_t) {
    const Share& given = *static_cast<Share*>(address);
    given.work(given.job);
  };
  check(api->KernelContext_ParallelFor(running, run, threads, 0, &share));
}

// Exceptions must not cross the C interface.
template <class Work>
OrtStatus* status_of(const Work& work) noexcept {
  try {
    work();
    return nullptr;
  } catch (const std::invalid_argument& error) {
    return api->CreateStatus(ORT_INVALID_ARGUMENT, error.what());
  } catch (const std::exception& error) {
    return api->CreateStatus(ORT_FAIL, error.what());
  }
}

class Operator : public OrtCustomOp {
 public:
  explicit Operator(Definition definition) : OrtCustomOp{}, definition_(std::move(definition)) {
    using Op = const OrtCustomOp*;
    version = kApiVersion;
    GetName = [](Op op) { return of(op).name; };
    GetExecutionProviderType = [](Op) { return "CPUExecutionProvider"; };
    GetStartVersion = GetEndVersion = [](Op) { return 1; };
    GetInputTypeCount = [](Op op) { return of(op).inputs.size(); };
    GetOutputTypeCount = [](Op op) { return of(op).outputs.size(); };
    GetInputType = [](Op op, size_t i) { return element_type(of(op).inputs[i].dtype); };
    GetOutputType = [](Op op, size_t i) { return element_type(of(op).outputs[i].dtype); };
    GetInputCharacteristic = [](Op op, size_t i) {
      return of(op).inputs[i].is_optional ? INPUT_OUTPUT_OPTIONAL : INPUT_OUTPUT_REQUIRED;
    };
    GetOutputCharacteristic = [](Op, size_t) { return INPUT_OUTPUT_REQUIRED; };
    GetInputMemoryType = [](Op, size_t) { return OrtMemTypeDefault; };
    CreateKernelV2 = [](Op op, const OrtApi*, const OrtKernelInfo* info, void** kernel) {
      return status_of([&] { *kernel = new Kernel(of(op).make(Attributes(info))); });
    };
    KernelComputeV2 = [](void* kernel, OrtKernelContext* context) {
      return status_of([&] {
        Call call(running = context);
        (*static_cast<const Kernel*>(kernel))(call);
      });
    };
    KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  }

 private:
  static const Definition& of(const OrtCustomOp* op) {
    return static_cast<const Operator*>(op)->definition_;
  }

  Definition definition_;
};

// Never freed: sessions point to it, and may outlive this library's static objects.
OrtCustomOpDomain* new_domain() {
  borrow_pool(run_on_pool);
  OrtCustomOpDomain* domain;
  check(api->CreateCustomOpDomain(kDomain, &domain));
  for (const auto list : {site_operators, feature_operators, detection_operators}) {
    for (Definition& definition : list()) {
      check(api->CustomOpDomain_Add(domain, new Operator(std::move(definition))));
    }
  }
  return domain;
}

}  // namespace
}  // namespace se::onnx

extern "C" __attribute__((visibility("default"))) OrtStatus* ORT_API_CALL
RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  using namespace se::onnx;
  api = base->GetApi(kApiVersion);
  if (!api) {
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "sparseengine needs ONNX Runtime 1.17 or later");
  }
  return status_of([&] {
    static OrtCustomOpDomain* const domain = new_domain();
    check(api->AddCustomOpDomain(options, domain));
    // The runtime would set memory aside for each shape of input that it meets, to lay out the next
    // run of that shape. But here the sizes depend on the coordinates, and that memory is wasted.
    check(api->DisableMemPattern(options));
  });
}
