package envd

import (
	"context"
	"errors"
	"io/fs"
	"path"

	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/paddock-sandbox/paddock/internal/app/e2b/envd/internal/pb"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// entryOf gives every file one of two types, since the SDKs leave others out of listings.
func entryOf(f interact.FileInfo) *pb.Entry {
	entry := &pb.Entry{
		Name: path.Base(f.Path), Path: f.Path, Type: pb.FileType_FILE_TYPE_FILE, Size: f.Size,
		Mode: uint32(f.Mode.Perm()), Permissions: f.Mode.String(), Owner: f.Owner, Group: f.Group,
		ModifiedTime: timestamppb.New(f.Modified), Metadata: f.Metadata,
	}
	if f.IsDir() {
		entry.Type = pb.FileType_FILE_TYPE_DIRECTORY
	}
	if f.Mode&fs.ModeSymlink != 0 {
		entry.IsSymlink, entry.SymlinkTarget = true, &f.Target
		if !path.IsAbs(f.Target) {
			entry.SymlinkTarget = new(path.Join(path.Dir(f.Path), f.Target))
		}
	}
	if f.TargetMode != nil {
		entry.Mode = uint32(f.TargetMode.Perm())
	}
	return entry
}

func entryResponse(f interact.FileInfo, err error) (*pb.EntryResponse, error) {
	return &pb.EntryResponse{Entry: entryOf(f)}, err
}

func (c call) stat(ctx context.Context, req *pb.PathRequest) (*pb.EntryResponse, error) {
	return entryResponse(c.Guest.Stat(ctx, c.path(req.GetPath())))
}

// makeDir gives a template's default user a directory anywhere, as E2B does and as harnesses
// expect of /workspace. Whoever has such a sandbox may ask for root anyway.
func (c call) makeDir(ctx context.Context, req *pb.PathRequest) (*pb.EntryResponse, error) {
	dir := c.path(req.GetPath())
	info, err := c.Guest.Mkdir(ctx, dir)
	if !errors.Is(err, wire.Permission) || c.User == "" || dir.User != c.User || !path.IsAbs(dir.Path) {
		return entryResponse(info, err)
	}
	dir.User = "0"
	if _, err := c.Guest.Mkdir(ctx, dir); err != nil {
		return nil, err
	}
	return entryResponse(c.Guest.SetAttributes(ctx, dir, interact.Attributes{Owner: c.User}))
}

func (c call) move(ctx context.Context, req *pb.MoveRequest) (*pb.EntryResponse, error) {
	return entryResponse(c.Guest.Move(ctx, c.path(req.GetSource()), c.path(req.GetDestination()).Path))
}

func (c call) remove(ctx context.Context, req *pb.PathRequest) (*emptypb.Empty, error) {
	return &emptypb.Empty{}, c.Guest.Remove(ctx, c.path(req.GetPath()))
}

func (c call) listDir(ctx context.Context, req *pb.ListDirRequest) (*pb.ListDirResponse, error) {
	files, err := c.Guest.List(ctx, c.path(req.GetPath()), int(req.GetDepth()))
	resp := &pb.ListDirResponse{Entries: make([]*pb.Entry, len(files))}
	for i, f := range files {
		resp.Entries[i] = entryOf(f)
	}
	return resp, err
}

var eventTypes = map[interact.Action]pb.EventType{
	interact.Created: pb.EventType_EVENT_TYPE_CREATE,
	interact.Written: pb.EventType_EVENT_TYPE_WRITE,
	interact.Removed: pb.EventType_EVENT_TYPE_REMOVE,
	interact.Renamed: pb.EventType_EVENT_TYPE_RENAME,
	interact.Chmoded: pb.EventType_EVENT_TYPE_CHMOD,
}

func changeOf(c interact.Change) *pb.Change {
	change := &pb.Change{Name: c.Name, Type: eventTypes[c.Action]}
	if c.Info != nil {
		change.Entry = entryOf(*c.Info)
	}
	return change
}

func (c call) watchRequest(req *pb.WatchRequest) interact.WatchRequest {
	return interact.WatchRequest{Path: c.path(req.GetPath()), Recursive: req.GetRecursive(), Describe: req.GetIncludeEntry()}
}

func (c call) watchDir(ctx context.Context, req *pb.WatchRequest, out *sender[pb.WatchResponse]) error {
	watcher, err := c.Guest.Watch(ctx, c.watchRequest(req))
	if err != nil {
		return err
	}
	defer watcher.Close()
	if err := out.send(&pb.WatchResponse{Kind: &pb.WatchResponse_Start{Start: &emptypb.Empty{}}}); err != nil {
		return err
	}
	defer out.keepAlive(c.header, &pb.WatchResponse{Kind: &pb.WatchResponse_Keepalive{Keepalive: &emptypb.Empty{}}})()
	for {
		changes, err := watcher.Next()
		if err != nil {
			return err
		}
		for _, change := range changes {
			if err := out.send(&pb.WatchResponse{Kind: &pb.WatchResponse_Filesystem{Filesystem: changeOf(change)}}); err != nil {
				return err
			}
		}
	}
}

func (c call) createWatcher(ctx context.Context, req *pb.WatchRequest) (*pb.Watcher, error) {
	id, err := c.Guest.KeepWatching(ctx, c.watchRequest(req))
	return &pb.Watcher{WatcherId: id}, err
}

func (c call) getWatcherEvents(ctx context.Context, req *pb.Watcher) (*pb.Changes, error) {
	changes, err := c.Guest.Changes(ctx, req.GetWatcherId())
	resp := &pb.Changes{Events: make([]*pb.Change, len(changes))}
	for i, change := range changes {
		resp.Events[i] = changeOf(change)
	}
	return resp, err
}

func (c call) removeWatcher(ctx context.Context, req *pb.Watcher) (*emptypb.Empty, error) {
	return &emptypb.Empty{}, c.Guest.Unwatch(ctx, req.GetWatcherId())
}
