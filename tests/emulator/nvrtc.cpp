// The part of NVRTC that faltung calls, with g++ behind it. Its "cubins" are shared libraries.
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

namespace {

// The sanitizers trap what a GPU would: a misaligned vector, or an index past a register array.
const char* const COMPILER =
    "g++ -x c++ -std=c++17 -O1 -march=native -pipe -shared -fPIC -fvisibility=hidden -nostdlib -s "
    "-fwrapv "
    "-fno-exceptions -fno-strict-aliasing -ffp-contract=off -fno-threadsafe-statics "
    "-fsanitize=alignment,bounds,integer-divide-by-zero -fsanitize-undefined-trap-on-error";

struct Program {
  std::map<std::string, std::string> files;
  std::string image, log;
};

std::string read_file(const std::string& path) {
  std::stringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

}  // namespace

extern "C" {

int nvrtcVersion(int* major, int* minor) { return *major = 12, *minor = 0, 0; }

const int ARCHITECTURES[] = {75, 80, 86, 90};
int nvrtcGetNumSupportedArchs(int* count) { return *count = std::size(ARCHITECTURES), 0; }
int nvrtcGetSupportedArchs(int* list) {
  return memcpy(list, ARCHITECTURES, sizeof ARCHITECTURES), 0;
}

int nvrtcCreateProgram(Program** program, const char* source, const char*, int count,
                       const char* const* texts, const char* const* names) {
  auto& files = (*program = new Program)->files;
  files["kernel.cu"] = source;
  for (int i = 0; i < count; ++i) files[names[i]] = texts[i];
  for (const std::string name : {"target.cuh", "hopper_target.cuh", "machine.h", "tensor_map.h"})
    files[name] = read_file(getenv("EMULATOR_SOURCE") + ("/" + name));
  return 0;
}

int nvrtcCompileProgram(Program* program, int count, const char* const* options) {
  // A test can hold compilations back until this file exists.
  if (const char* gate = getenv("EMULATED_GATE"))
    while (!std::filesystem::exists(gate)) usleep(10000);
  std::string folder = std::string(getenv("EMULATOR_BUILD")) + "/compile-XXXXXX", flags;
  if (!mkdtemp(folder.data())) return 1;
  for (const auto& [name, text] : program->files) std::ofstream(folder + "/" + name) << text;
  for (int i = 0; i < count; ++i)
    if (!strncmp(options[i], "-arch=", 6))
      flags = " -D__CUDA_ARCH__=" + std::to_string(10 * atoi(strchr(options[i], '_') + 1));
  std::stringstream command;
  command << "cd " << std::quoted(folder) << " && " << COMPILER << flags
          << " kernel.cu -o image -lm -lc 2>log";
  const int status = system(command.str().c_str());
  program->image = read_file(folder + "/image"), program->log = read_file(folder + "/log");
  std::filesystem::remove_all(folder);
  return status == 0 ? 0 : 6;
}

int nvrtcDestroyProgram(Program** program) { return delete *program, 0; }

#define RESULT(Name, field)                                  \
  int nvrtcGet##Name##Size(Program* program, size_t* size) { \
    return *size = program->field.size(), 0;                 \
  }                                                          \
  int nvrtcGet##Name(Program* program, char* to) {           \
    return program->field.copy(to, std::string::npos), 0;    \
  }
RESULT(ProgramLog, log)
RESULT(CUBIN, image)
RESULT(PTX, image)

}  // extern "C"
