package record

import (
	"hash/maphash"
	"strconv"
	"strings"
)

// A share is a part of the log's space. Each event counts against one, so that a flood of some
// cannot crowd out the others. A share fills in three stages: at first it takes every event,
// then only those that repeat no other, and its last quarter is a reserve for events that are
// unlike the many before them.
type share struct {
	name string
	size int64
	// merges says that repeats may be counted in place of being written.
	merges bool
}

var (
	processShare    = share{"processes", 128 << 20, true}
	callShare       = share{"system calls", 96 << 20, true}
	readShare       = share{"reads of files", 32 << 20, true}
	refusedShare    = share{"refused system calls", 8 << 20, true}
	connectionShare = share{"connections", 16 << 20, true}
	requestShare    = share{"requests", 48 << 20, true}
	credentialShare = share{"requests with credentials", 48 << 20, true}
	statementShare  = share{"SQL statements", 48 << 20, true}
	denialShare     = share{"denials", 16 << 20, true}
	sessionShare    = share{"commands from outside", 32 << 20, false}
	orderShare      = share{"orders", 4 << 20, false}
	tallyShare      = share{"counts of repeats and losses", 8 << 20, false}
	lifeShare       = share{"the sandbox's life", 16 << 20, false}
)

func shareOf(e Event) share {
	switch e.Type {
	case TypeExec, TypeExit, TypeCounts:
		return processShare
	case TypeFile, TypeSocket, TypeSyscall:
		if e.Verdict == Deny {
			return refusedShare
		} else if e.Op == OpRead {
			return readShare
		}
		return callShare
	case TypeNet, TypeDNS, TypeClose, TypeHTTP, TypeLogin, TypeCommand, TypeMasked:
		switch {
		case e.Verdict == Deny:
			return denialShare
		case e.Credential != "":
			return credentialShare
		case e.Type == TypeHTTP:
			return requestShare
		}
		return connectionShare
	case TypeStatement:
		return statementShare
	case TypeSession:
		return sessionShare
	case TypeOrder, TypeHostRequest:
		return orderShare
	case TypeRepeat, TypeLost:
		return tallyShare
	}
	return lifeShare
}

// groupsOf names the nested groups that an event is in, the widest first. The first may use a
// quarter of its share's reserve, and each of the others a quarter of the one before.
func groupsOf(e Event) []string {
	switch e.Type {
	case TypeExec:
		return []string{e.Path}
	case TypeFile:
		top, second := firstComponents(e.Path)
		return []string{string(e.Op) + strconv.FormatBool(e.Result == OK), top, second}
	case TypeSocket:
		return []string{string(e.Op), e.Host + e.Path, strconv.Itoa(int(e.Port))}
	case TypeSyscall:
		return []string{e.Syscall, e.Result}
	case TypeCommand:
		return []string{e.Credential, e.RemoteCommand}
	case TypeStatement:
		verb, rest, _ := strings.Cut(e.Statement, " ")
		return []string{strings.ToLower(verb), rest[:min(len(rest), 32)]}
	case TypeNet, TypeDNS, TypeClose, TypeHTTP:
		labels := strings.Split(e.Host, ".")
		domain := strings.Join(labels[max(0, len(labels)-2):], ".")
		top, _ := firstComponents(e.Path)
		return []string{e.Method + string(e.Code) + e.Credential, domain, e.Host + "/" + top}
	}
	return []string{""}
}

func firstComponents(path string) (first, second string) {
	first, rest, _ := strings.Cut(strings.TrimPrefix(path, "/"), "/")
	second, _, _ = strings.Cut(rest, "/")
	return first, second
}

// hashSeed is secret, so that a workload cannot make one event pass for another.
var hashSeed = maphash.MakeSeed()

// chain returns the hash of a text in the context that an earlier hash stands for.
func chain(context uint64, text string) uint64 {
	return maphash.Comparable(hashSeed, struct {
		context uint64
		text    string
	}{context, text})
}

// A space is what one log has used of a share.
type space struct {
	share
	used      int64
	byGroup   map[uint64]int64 // of the reserve
	announced bool             // the log says that the share has no room
}

func (s *space) isMerging() bool { return s.merges && s.used >= s.size/8 }

func (s *space) inReserve() bool { return s.used >= s.size/4*3 }

// admit reports whether there is room for an event. If there is, the caller writes the event
// and passes its size to charge.
func (s *space) admit(e Event) (charge func(size int64), ok bool) {
	var groups []uint64
	if s.inReserve() {
		group, allowance := chain(0, string(e.Type)), s.size/4
		for _, name := range groupsOf(e) {
			group, allowance = chain(group, name), allowance/4
			if s.byGroup[group] >= allowance {
				return nil, false
			}
			groups = append(groups, group)
		}
	}
	return func(size int64) {
		s.used += size
		for _, group := range groups {
			s.byGroup[group] += size
		}
	}, s.used < s.size
}
