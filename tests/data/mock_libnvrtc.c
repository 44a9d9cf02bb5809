// A mock libnvrtc of version MAJOR.MINOR that supports sm_80 and sm_MAX_ARCH. Its cubins are valid only for the mock
// libcuda.
#include <stdlib.h>
#include <string.h>

enum { OK, INVALID_OPTION = 5 };
static const char OUTPUT[] = "mock", TARGET_OPTION[] = "--gpu-architecture=sm_";

int nvrtcVersion(int* major, int* minor) { return *major = MAJOR, *minor = MINOR, OK; }
int nvrtcGetNumSupportedArchs(int* count) { return *count = 2, OK; }
int nvrtcGetSupportedArchs(int* architectures) { return architectures[0] = 80, architectures[1] = MAX_ARCH, OK; }

int nvrtcCreateProgram(void) { return OK; }
int nvrtcDestroyProgram(void) { return OK; }
int nvrtcCompileProgram(void* program, int option_count, const char** options) {
    for (int index = 0; index < option_count; index++) {
        if (strncmp(options[index], TARGET_OPTION, strlen(TARGET_OPTION))) continue;
        int arch = atoi(options[index] + strlen(TARGET_OPTION));
        if (arch != 80 && arch != MAX_ARCH) return INVALID_OPTION;
    }
    return OK;
}

int nvrtcGetProgramLogSize(void* program, size_t* bytes) { return *bytes = sizeof OUTPUT, OK; }
int nvrtcGetProgramLog(void* program, char* log) { return strcpy(log, OUTPUT), OK; }
int nvrtcGetCUBINSize(void* program, size_t* bytes) { return *bytes = sizeof OUTPUT, OK; }
int nvrtcGetCUBIN(void* program, char* cubin) { return strcpy(cubin, OUTPUT), OK; }
