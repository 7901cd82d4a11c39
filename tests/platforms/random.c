// Wine 8 lacks this function of Windows 10, without which no library written in Rust loads.
#include <windows.h>

BOOLEAN NTAPI SystemFunction036(void* bytes, ULONG count);

__declspec(dllexport) BOOL WINAPI ProcessPrng(void* bytes, SIZE_T count) {
  return SystemFunction036(bytes, (ULONG)count);
}
