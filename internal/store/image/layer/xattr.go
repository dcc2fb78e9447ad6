package layer

import (
	"archive/tar"
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
)

// paxXattr prefixes an extended attribute in a tar header.
const paxXattr = "SCHILY.xattr."

// xattrs returns the extended attributes among a header's records. It drops those that
// Linux would not set on this type of file, as Docker does, and overlayfs's own, with
// which a layer could redirect lookups.
func xattrs(records map[string]string, typ byte) (map[string]string, error) {
	var kept map[string]string
	for key, value := range records {
		name, ok := strings.CutPrefix(key, paxXattr)
		if !ok {
			continue
		}
		if len(name) > maxName {
			return nil, fmt.Errorf("an extended attribute's name is longer than the limit of %d bytes", maxName)
		}
		switch space, rest, _ := strings.Cut(name, "."); {
		case rest == "", strings.HasPrefix(rest, "overlay."):
			continue
		case name == "system.posix_acl_access" && typ != tar.TypeSymlink,
			name == "system.posix_acl_default" && typ == tar.TypeDir:
			var err error
			value, err = diskACL([]byte(value))
			if err != nil {
				return nil, fmt.Errorf("%s: %w", name, err)
			}
		case space == "security", space == "trusted":
		case space == "user" && (typ == tar.TypeReg || typ == tar.TypeDir):
		default:
			continue
		}
		if kept == nil {
			kept = map[string]string{}
		}
		kept[strings.Clone(name)] = strings.Clone(value) // not the whole header
	}
	return kept, nil
}

// diskACL converts an access control list from the form that getxattr returns to the
// one that ext4 stores, in which only named users and groups have an ID.
func diskACL(acl []byte) (string, error) {
	const userObj, user, groupObj, group, mask, other = 1, 2, 4, 8, 16, 32
	malformed := errors.New("malformed access control list")
	if len(acl)%8 != 4 || binary.LittleEndian.Uint32(acl) != 2 {
		return "", malformed
	}
	disk := []byte{1, 0, 0, 0}
	var seen, last uint16
	for e := acl[4:]; len(e) > 0; e = e[8:] {
		switch tag := binary.LittleEndian.Uint16(e); {
		case tag < last || binary.LittleEndian.Uint16(e[2:]) > 7:
			return "", malformed
		case tag == user || tag == group:
			disk, seen, last = append(disk, e[:8]...), seen|tag, tag
		case (tag == userObj || tag == groupObj || tag == mask || tag == other) && seen&tag == 0:
			disk, seen, last = append(disk, e[:4]...), seen|tag, tag
		default:
			return "", malformed
		}
	}
	if required := uint16(userObj | groupObj | other); seen&required != required || seen&(user|group) != 0 && seen&mask == 0 {
		return "", malformed
	}
	return string(disk), nil
}
