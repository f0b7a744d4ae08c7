// Run-time detection of the optional dependencies.
#pragma once

#include <string>

namespace tokenferry {

struct Availability {
  bool usable;
  std::string text;  // a description if usable; otherwise the reason and how to fix it
};

struct Dependencies {
  Availability cuda;  // for the calling thread's current GPU
  Availability ucx;
  Availability pmix;
};

// Local. Loads the libraries, but opens no port and contacts no launcher.
Dependencies probe_dependencies();

}  // namespace tokenferry
