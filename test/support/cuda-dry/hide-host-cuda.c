// An LD_AUDIT module that hides this machine's CUDA libraries from the loader, so that a test sees a host with only a
// driver. Libraries under TEST_ROOT and PACKAGE_ROOT stay visible.
#define _GNU_SOURCE
#include <link.h>
#include <string.h>

static int hasPrefix(const char* text, const char* prefix) { return strncmp(text, prefix, strlen(prefix)) == 0; }

unsigned la_version(unsigned version) { return LAV_CURRENT; }

char* la_objsearch(const char* path, uintptr_t* cookie, unsigned flag) {
  const int isCuda = strstr(path, "/libcudart.") || strstr(path, "/libcublas") || strstr(path, "/libcurand.");
  return isCuda && !hasPrefix(path, TEST_ROOT) && !hasPrefix(path, PACKAGE_ROOT) ? NULL : (char*)path;
}
