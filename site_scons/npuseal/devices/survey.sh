# Reads a device and changes nothing; it does not even open the node. Each line is KEY, NAME and VALUE, with tabs.
# survey.py sets $node and $module, and $asked, $libraries and $folders, which have one path a line.
export LC_ALL=C
IFS='
'
say() { printf '%s\t%s\t%s\n' "$1" "$2" "$3"; }
text() { [ -r "$1" ] && tr -d '\000' <"$1" | tr '\n' ' '; }
hashed() { sum=$(sha256sum <"$1") && say library "$1" "${sum%% *}"; }

for tool in cat chmod dd df env find grep head id ls mkdir mkfifo rm sha256sum sleep tr uname wc; do
  command -v "$tool" >/dev/null || say missing "$tool"
done
say machine '' "$(uname -m)"
say kernel '' "$(uname -r) $(uname -v)"
say user '' "$(id -u)"
say boot_id '' "$(text /proc/sys/kernel/random/boot_id)"
say tainted '' "$(text /proc/sys/kernel/tainted)"
say free '' "$(df -Pk /tmp | tr '\n' ' ')"
for file in /sys/firmware/devicetree/base/serial-number /sys/devices/soc0/serial_number \
  /sys/kernel/config/usb_gadget/*/strings/0x409/serialnumber /sys/class/android_usb/android0/iSerial; do
  say serial '' "$(text "$file")"
done
for zone in /sys/class/thermal/thermal_zone*; do
  say temperature "${zone##*/} $(text "$zone/type")" "$(text "$zone/temp")"
done

if [ -e "$node" ]; then
  say node "$([ -r "$node" ] && [ -w "$node" ] && echo accessible)" "$(ls -ldLn "$node")"
  for process in /proc/[0-9]*; do
    # Kernel threads and processes that have ended have no command line, and hold nothing.
    [ -r "$process/fd" ] || [ -z "$(text "$process/cmdline")" ] || say hidden "$process"
    for file in "$process"/fd/*; do
      [ "$file" -ef "$node" ] && say holder "${process##*/} $(text "$process/comm")" && break
    done
  done
fi
for file in "/sys/module/$module/parameters"/*; do
  [ -r "$file" ] && say parameter "${file##*/}" "$(text "$file")"
done
say driver '' "$(text /sys/kernel/debug/gc/version)"
say driver '' "$(text "/sys/module/$module/version")"
# Only a login shell would have read the profile that sets this variable.
for folder in "$VIVANTE_SDK_DIR" $(grep -h '^[^#]*VIVANTE_SDK_DIR=' /etc/profile /etc/profile.d/* | tr -d "\"'") /usr /vendor; do
  folder=${folder##*=}
  [ -n "$folder" ] && [ -f "$folder/include/CL/cl_viv_vx_ext.h" ] && say sdk_dir '' "$folder"
done

[ -e /simulator/bin/server ] && say simulator /simulator/bin/server
for folder in $folders; do
  for name in GAL OpenVX OpenVXU VSC ArchModelSw NNArchPerf CLC ovxlib tim-vx NBGlinker VIPhal VIPlite VIPuser; do
    [ -f "$folder/lib$name.so" ] && hashed "$folder/lib$name.so"
  done
  [ -f "$folder/libOpenVX.so.1" ] && hashed "$folder/libOpenVX.so.1"
  [ -f "$folder/libGAL.so" ] && say marker '' "$(tr '\000' '\n' <"$folder/libGAL.so" | grep -F '$VERSION$' | head -n 1)"
  [ -e "$folder/libEmulator.so" ] && say simulator "$folder/libEmulator.so"
  for name in libtim-vx.so libOpenVX.so libOpenVX.so.1 libNBGlinker.so libVIPlite.so; do
    grep -qF /simulator/bin/ "$folder/$name" && say simulator "$folder/$name"
  done
done
set -f
for file in $libraries; do
  [ -f "$file" ] && hashed "$file"
done
for file in $asked; do
  { [ -e "$file" ] || [ -L "$file" ]; } && say present "$file"
done
# The rest of the reply is the kernel's log.
if log=$(dmesg); then
  say log
  printf '%s\n' "$log"
fi
