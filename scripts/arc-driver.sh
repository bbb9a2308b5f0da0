#!/bin/bash
# Sets up Intel's current GPU driver over a stand-in for an Arc card, and prints the folder that holds them:
#   FOLDER/ocloc                            Intel's compiler, which knows Battlemage
#   STAND_IN_CARD=b70 FOLDER/run PROGRAM    a program for which an a770, b580 or b70 is present
# It needs Debian and gcc, but no root: unstable's packages come from the system's own mirror, and are only unpacked.
# They are fetched once. Delete the folder to get newer ones.
set -euo pipefail
sources=$(dirname "$(readlink -f "$0")")/../tests/arc/stand_in
folder=${XDG_CACHE_HOME:-$HOME/.cache}/strata-arc
mkdir -p "$folder"
cd "$folder"
exec 9>lock
flock 9

unpack_driver() {
    local mirror private=$folder/apt
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -v security | sed -n 1p)
    rm -rf apt unpacking
    mkdir -p apt/{lists,archives}/partial apt/no-parts
    touch apt/status
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror unstable main" >apt/sources.list
    local apt=(apt-get -qq -o Acquire::Languages=none -o "APT::Sandbox::User=$(id -un)" -o "Dir::Cache=$private" -o "Dir::State::Lists=$private/lists"
        -o "Dir::State::Status=$private/status" -o "Dir::Etc::SourceList=$private/sources.list"
        -o "Dir::Etc::SourceParts=$private/no-parts")
    "${apt[@]}" update --error-on=any
    # With an empty status, that brings all that they need, down to the C library.
    "${apt[@]}" install --download-only --no-install-recommends \
        intel-ocloc intel-opencl-icd libze-intel-gpu1 libze1 libigc2 libigdfcl2 linux-libc-dev
    for package in apt/archives/*.deb; do
        dpkg-deb --extract "$package" unpacking
    done
    mv unpacking debian
    rm -rf apt
}
[ -d debian ] || unpack_driver >&2

mkdir -p include vendors
ln -sfn ../debian/usr/include/drm include/drm
if [ ! -e stand_in.so ] || [ -n "$(find "$sources" -newer stand_in.so)" ]; then
    gcc -O2 -Wall -U_FORTIFY_SOURCE -shared -fPIC -Iinclude -idirafter debian/usr/include -o stand_in.new "$sources"/*.c
    mv stand_in.new stand_in.so
fi

# The driver needs a newer C library than the system's, so programs start through that library's own loader.
write_launcher() {
    cat >"$1.new" <<END
#!/bin/sh
folder=\$(dirname "\$0")
libraries=\$folder/debian/usr/lib/x86_64-linux-gnu
$2
exec "\$libraries/ld-linux-x86-64.so.2" --library-path "\$libraries:\$libraries/intel-opencl:\${LD_LIBRARY_PATH:-/lib}" $3 "\$@"
END
    chmod +x "$1.new"
    mv "$1.new" "$1"
}
echo "$folder/debian/usr/lib/x86_64-linux-gnu/intel-opencl/libigdrcl.so" >vendors/intel.icd
write_launcher ocloc "" '"$folder"/debian/usr/bin/ocloc-*'
# Both loaders are told where the driver is. With direct submission, it would expect the card to poll a ring of commands.
write_launcher run 'export OCL_ICD_VENDORS="$folder/vendors" ZE_ENABLE_ALT_DRIVERS="$libraries/libze_intel_gpu.so.1"
export NEOReadDebugKeys=1 EnableDirectSubmission=0' \
    '--preload "$folder/stand_in.so"'
echo "$folder"
