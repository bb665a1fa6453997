#include "bundle_files.h"

#include <openssl/evp.h>
#include <openssl/sha.h>

#include <array>
#include <fstream>
#include <iomanip>
#include <iterator>
#include <memory>
#include <regex>
#include <vector>

#include "error.h"

namespace boxrt {
namespace {

namespace fs = std::filesystem;

constexpr size_t kChunkBytes = 1 << 20;
constexpr char kDirectoryHint[] = "; pass a directory written by `boxrt export --format native`";

std::ifstream open_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw Error(BOXRT_ERROR_BUNDLE, "cannot open ", path.string(), kDirectoryHint);
  return file;
}

std::string compute_sha256(const fs::path& path) {
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context(EVP_MD_CTX_new(),
                                                                        EVP_MD_CTX_free);
  TORCH_CHECK(context && EVP_DigestInit_ex(context.get(), EVP_sha256(), nullptr));
  std::vector<char> chunk(kChunkBytes);
  for (std::ifstream file = open_file(path); file;) {
    file.read(chunk.data(), chunk.size());
    TORCH_CHECK(EVP_DigestUpdate(context.get(), chunk.data(), file.gcount()));
  }
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest;
  TORCH_CHECK(EVP_DigestFinal_ex(context.get(), digest.data(), nullptr));
  std::ostringstream hex;
  for (const int byte : digest) hex << std::hex << std::setfill('0') << std::setw(2) << byte;
  return hex.str();
}

void verify_file(const fs::path& path, uintmax_t size, const std::string& sha256) {
  if (!fs::is_regular_file(path)) throw make_bundle_error(path, " is missing");
  if (fs::file_size(path) != size) {
    throw make_bundle_error(path, " has ", fs::file_size(path), " bytes, not ", size);
  }
  if (compute_sha256(path) != sha256) {
    throw make_bundle_error(path, " has changed since it was exported");
  }
}

}  // namespace

BundleFiles::BundleFiles(const fs::path& directory) : directory_(directory) {
  std::ifstream file = open_file(directory / "manifest.json");
  const std::string manifest(std::istreambuf_iterator<char>(file), {});
  // libtorch exposes no JSON parser, and these entries need none: they are flat and unescaped.
  const std::regex entry_pattern(
      R"re("([\w./-]+)":\s*\{\s*"size":\s*(\d+),\s*"sha256":\s*"(\w+)")re");
  for (std::sregex_iterator entry(manifest.begin(), manifest.end(), entry_pattern), end;
       entry != end; ++entry) {
    verify_file(directory / entry->str(1), std::stoull(entry->str(2)), entry->str(3));
    names_.insert(entry->str(1));
  }
}

fs::path BundleFiles::get_path(const std::string& name) const {
  if (!names_.contains(name)) {
    throw Error(BOXRT_ERROR_BUNDLE, "the manifest of ", directory_.string(), " does not list ",
                name, kDirectoryHint);
  }
  return directory_ / name;
}

}  // namespace boxrt
