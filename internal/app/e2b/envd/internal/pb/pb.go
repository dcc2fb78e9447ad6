// Package pb holds the messages of E2B's envd.
//
// The definitions are our own, written from what the SDKs send and read. What must
// match theirs are the names, numbers and types of the fields.
package pb

//go:generate sh -c "protoc --plugin=protoc-gen-go=$(go tool -n protoc-gen-go) --go_out=paths=source_relative:. *.proto"

// The version of protoc would make the output differ between machines.
//go:generate sh -c "sed -i -E '/^\\/\\/[-[:space:]]+protoc +v/d' *.pb.go"
