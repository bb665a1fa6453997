#pragma once

#include <filesystem>
#include <set>
#include <string>

namespace boxrt {

// The files that a bundle's manifest.json lists.
class BundleFiles {
 public:
  // Throws unless every file has the size and SHA-256 in the manifest.
  explicit BundleFiles(const std::filesystem::path& directory);

  // Throws if the manifest does not list `name`, so that no unverified file is read.
  std::filesystem::path get_path(const std::string& name) const;

 private:
  std::filesystem::path directory_;
  std::set<std::string> names_;
};

}  // namespace boxrt
