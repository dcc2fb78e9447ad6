// Package pb is the part of Nomad's plugin protocol that the driver uses.
//
// The definitions are our own, because Nomad's Go packages are not under an
// open-source licence. What must match Nomad's are the field numbers and types,
// and the names of the packages, services, methods and RecoverableError. Gaps in
// the numbering are fields that we ignore.
package pb

//go:generate sh -c "protoc --plugin=protoc-gen-go=$(go tool -n protoc-gen-go) --plugin=protoc-gen-go-grpc=$(go tool -n protoc-gen-go-grpc) --go_out=paths=source_relative:. --go-grpc_out=paths=source_relative:. *.proto"

// The version of protoc would make the output differ between machines.
//go:generate sh -c "sed -i -E '/^\\/\\/[-[:space:]]+protoc +v/d' *.pb.go"
