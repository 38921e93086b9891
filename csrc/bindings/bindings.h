// What a file that binds tensors needs: pybind11 with torch's own casters.
#pragma once

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "csrc/bindings/binders.h"
