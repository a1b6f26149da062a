// Compiles only if native/binding/ort-api.h agrees with ONNX Runtime's own header.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "../../../native/binding/ort-api.h"

// The addon passes enums as int, and receives them through int pointers.
template <class Type>
struct EnumToInt {
  using type = std::conditional_t<std::is_enum_v<Type>, int, Type>;
  static_assert(!std::is_enum_v<Type> || sizeof(std::conditional_t<std::is_enum_v<Type>, Type, int>) == sizeof(int));
};

template <class Type>
struct EnumToInt<Type*> {
  using type = std::conditional_t<std::is_enum_v<Type>, int*, Type*>;
};

template <class Result, class... Parameters>
auto toIntSignature(Result (*)(Parameters...)) -> typename EnumToInt<Result>::type (*)(typename EnumToInt<Parameters>::type...);

#define CHECK_FUNCTION(slot, name, Result, ...)                  \
  static_assert(offsetof(OrtApi, name) == slot * sizeof(void*)); \
  static_assert(std::is_same_v<decltype(toIntSignature(OrtApi::name)), Result (*)(__VA_ARGS__)>);
ORT_FUNCTIONS(CHECK_FUNCTION)

using reprise::ort::CustomOp;
#define CHECK_MEMBER(member, ortMember) static_assert(offsetof(CustomOp, member) == offsetof(OrtCustomOp, ortMember));
CHECK_MEMBER(version, version)
CHECK_MEMBER(name, GetName)
CHECK_MEMBER(provider, GetExecutionProviderType)
CHECK_MEMBER(inputType, GetInputType)
CHECK_MEMBER(inputCount, GetInputTypeCount)
CHECK_MEMBER(outputType, GetOutputType)
CHECK_MEMBER(outputCount, GetOutputTypeCount)
CHECK_MEMBER(destroyKernel, KernelDestroy)
CHECK_MEMBER(isInputOptional, GetInputCharacteristic)
CHECK_MEMBER(isOutputOptional, GetOutputCharacteristic)
CHECK_MEMBER(inputMemoryType, GetInputMemoryType)
CHECK_MEMBER(createKernel, CreateKernelV2)
CHECK_MEMBER(compute, KernelComputeV2)
static_assert(reprise::ort::API_VERSION <= ORT_API_VERSION);
