// Move-only C++17 wrappers over kvloft.h, which has each call's contract. Errors throw kvloft::Error.
#ifndef KVLOFT_HPP
#define KVLOFT_HPP

#include "cpp/cache.hpp"
#include "cpp/core.hpp"
#include "cpp/export.hpp"
#include "cpp/filter.hpp"
#include "cpp/index.hpp"
#include "cpp/pool.hpp"
#include "cpp/prompt.hpp"
#include "cpp/records.hpp"
#include "cpp/resident.hpp"
#include "cpp/store.hpp"

#endif  // KVLOFT_HPP
